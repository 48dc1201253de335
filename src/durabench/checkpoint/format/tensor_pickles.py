"""Writes the pickle of an ordinary tensor by hand, which is many times faster than torch's own way.

The bytes make the same call that ``torch.save`` would have pickled. That call is private to torch, so
this is the module to check when a new release of torch changes its format.
"""

import pickle
import struct
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch

PROTOCOL = 2  # ``weights_only=True`` reads no other pickle protocol.

#: An instruction with a number of four bytes.
_INSTRUCTION = struct.Struct("<cI")
_instruction = _INSTRUCTION.pack


@cache
def storage_classes() -> dict[torch.dtype, str]:
    """Return the name of torch's storage class for each dtype that has one.

    Newer dtypes have none. They are saved as bytes, with the dtype beside them.
    """
    return dict(torch.storage._dtype_to_storage_type_map())


def stored_as(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in storage_classes() else torch.uint8


def check_loadable(
    dtype: torch.dtype, size_bytes: int, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> None:
    """Refuse a tensor that ``torch.save`` would accept but ``torch.load`` could not load.

    Saving it would replace a good checkpoint with one that does not load.
    """
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and (last + 1) * dtype.itemsize > size_bytes:
        problem = "is too small for it, as when its memory has been freed"
    elif size_bytes % stored_as(dtype).itemsize:
        problem = "is no whole number of its elements. Clone it"
    else:
        return
    raise RuntimeError(
        f"A {dtype} tensor of shape {list(shape)} could not be loaded again, so nothing was saved: "
        f"its storage of {size_bytes} bytes {problem}."
    )


#: A tensor's dtype, device, storage size in bytes, offset, shape, strides and ``requires_grad``.
TensorFacts = tuple[torch.dtype, str, int, int, tuple[int, ...], tuple[int, ...], bool]


class MarkedTensors(NamedTuple):
    """The ordinary tensors of one object, in the order of their places in its pickle."""

    #: Each tensor's ``id``.
    identities: Sequence[int]
    #: The key of each tensor's storage.
    keys: Sequence[int]
    #: Where each tensor's facts are in ``facts``, which holds no repeats.
    fact_numbers: Sequence[int]
    facts: Sequence[TensorFacts]


class TensorEmitter:
    """Writes the pickles of one object's tensors.

    Each is the call ``_rebuild_tensor_v2(storage, offset, shape, strides, requires_grad,
    OrderedDict())``. Whatever repeats is stored in the pickle's memo, after the ``memo_used`` slots
    that the pickler took.
    """

    def __init__(self, memo_used: int) -> None:
        self._next_slot = memo_used
        self._recalls: dict[object, bytes] = {}

    def tensors(self, marked: MarkedTensors) -> Iterator[bytes]:
        """Yield the pickle of each tensor. One that comes again is a reference to its memo slot."""
        slots: dict[int, int] = {}
        around_key: dict[int, tuple[bytes, bytes]] = {}
        spelled: set[int] = set()
        rows = zip(marked.identities, marked.keys, marked.fact_numbers, strict=True)
        for identity, key, number in rows:
            if identity in slots:
                yield _instruction(pickle.LONG_BINGET, slots[identity])
                continue
            around = around_key.get(number)
            if not around:
                around = self._spell(*marked.facts[number])
                # The first result stores names in the memo. Cache the second, which refers to them.
                if number in spelled:
                    around_key[number] = around
                spelled.add(number)
            slot = slots[identity] = self._next_slot
            self._next_slot = slot + 1
            digits = b"%d" % key
            length = _instruction(pickle.BINUNICODE, len(digits))
            store = _instruction(pickle.LONG_BINPUT, slot)
            yield b"".join((around[0], length, digits, around[1], store))

    @classmethod
    def size_bytes(cls, marked: MarkedTensors) -> int:
        """Return the length of all that ``tensors`` yields, or raise what it would, in far less time."""
        keys, numbers = marked.keys, marked.fact_numbers
        if len(set(marked.identities)) < len(keys):
            keys = list(dict(zip(marked.identities, keys, strict=True)).values())
            numbers = list(dict(zip(marked.identities, numbers, strict=True)).values())
        # A repeat is one instruction. Any other tensor has one before its key and one at its end.
        total = _INSTRUCTION.size * (len(marked.keys) + len(keys)) + _digits(keys)
        emitter = cls(0)
        for number, count in Counter(numbers).items():
            total += sum(map(len, emitter._spell(*marked.facts[number])))
            if count > 1:
                total += (count - 1) * sum(map(len, emitter._spell(*marked.facts[number])))
        return total

    def _spell(
        self,
        dtype: torch.dtype,
        location: str,
        size_bytes: int,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        requires_grad: bool,
    ) -> tuple[bytes, bytes]:
        """Return the bytes that come before the storage's key, and those that come after it."""
        check_loadable(dtype, size_bytes, offset, shape, strides)
        storage_class = storage_classes().get(dtype)
        before = (
            self._name("torch._utils", f"_rebuild_tensor_v{2 if storage_class else 3}"),
            pickle.MARK * 2,
            self._once("storage", _text("storage")),
            self._name("torch", storage_class)
            if storage_class
            else self._name("torch.storage", "UntypedStorage"),
        )
        after = (
            self._once(location, _text(location)),
            _number(size_bytes // stored_as(dtype).itemsize) + pickle.TUPLE + pickle.BINPERSID,
            _number(offset) + _numbers(shape) + _numbers(strides),
            pickle.NEWTRUE if requires_grad else pickle.NEWFALSE,
            self._name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
            b"" if storage_class else self._name("torch", str(dtype).removeprefix("torch.")),
            pickle.TUPLE + pickle.REDUCE,
        )
        return b"".join(before), b"".join(after)

    def _name(self, module: str, name: str) -> bytes:
        return self._once((module, name), pickle.GLOBAL + f"{module}\n{name}\n".encode())

    def _once(self, thing: object, spelling: bytes) -> bytes:
        """Return the pickled thing the first time, and after that a reference to its memo slot."""
        if recall := self._recalls.get(thing):
            return recall
        slot = self._next_slot.to_bytes(4, "little")
        self._next_slot += 1
        self._recalls[thing] = pickle.LONG_BINGET + slot
        return spelling + pickle.LONG_BINPUT + slot


def _digits(numbers: Sequence[int]) -> int:
    """Return how many decimal digits the numbers have together."""
    ordered, total, power = sorted(numbers), len(numbers), 10
    while longer := len(ordered) - bisect_left(ordered, power):
        total, power = total + longer, 10 * power
    return total


def _text(text: str) -> bytes:
    data = text.encode()
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _number(number: int) -> bytes:
    return pickle.dumps(number, PROTOCOL)[2:-1]


def _numbers(numbers: tuple[int, ...]) -> bytes:
    return pickle.MARK + b"".join(map(_number, numbers)) + pickle.TUPLE
