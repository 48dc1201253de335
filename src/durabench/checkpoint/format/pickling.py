"""Splits an object into the pickle that ``torch.load`` expects and the storages that it refers to.

Torch takes tens of microseconds to pickle a tensor, which is longer than it takes to copy a small
one. So the pickler only leaves a mark in the place of each ordinary tensor.
``PickleCode`` later replaces each mark with that tensor's pickle. A blocking save does so while the
disk is busy, and a background save after the caller has gone on. Any other kind of tensor is pickled
at once, by its own ``__reduce_ex__``.

The elements of a large numpy array get a mark of a second kind, at which the finished pickle is cut.
Marks can be replaced only in a pickle of protocol 2 from Python's own pickler, so no other has any.
"""

import io
import os
import pickle
import pickletools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, TypedStorage, UntypedStorage
from torch.serialization import get_safe_globals, location_tag

from durabench.checkpoint.format import array_pickles
from durabench.checkpoint.format.array_pickles import Elements
from durabench.checkpoint.format.tensor_pickles import (
    PROTOCOL,
    MarkedTensors,
    TensorEmitter,
    TensorFacts,
    check_loadable,
    storage_classes,
    stored_as,
)
from durabench.checkpoint.io.memory import CPU

# The mark is random, so that no user's data can contain it. It is a number because the pickler
# writes a number out in full every time, and never as a reference to an earlier one.
_MARK = int.from_bytes(b"\x01" + os.urandom(16))
_MARK_BYTES = pickle.dumps(_MARK, PROTOCOL)[2:-1] + pickle.BINPERSID
_ARRAY_MARK = _MARK + 1
_ARRAY_MARK_BYTES = pickle.dumps(_ARRAY_MARK, PROTOCOL)[2:-1] + pickle.BINPERSID
_NEVER_TENSORS = frozenset({str, int, float, bool, tuple, list, dict, type(None)})


class Contents(NamedTuple):
    """The memory that a captured object refers to. It is not a copy: it belongs to the live object."""

    #: In the order of their keys.
    storages: list[UntypedStorage]
    #: In the order of their places in the pickle.
    arrays: list[Elements]


@dataclass(frozen=True)
class CapturedObject:
    """Everything about an object but its ``Contents``. Later changes to it have no effect here."""

    sizes_bytes: list[int]
    _on_host: bool
    _outline: bytes
    _memo_used: int
    _marked: MarkedTensors

    def on_host(self) -> bool:
        return self._on_host

    def pickle(self) -> "PickleCode":
        return PickleCode(self._outline, self._memo_used, self._marked)


class PickleCode:
    """The pickle of a captured object, which can be made a few tensors at a time.

    ``measure`` and ``finish`` both refuse a tensor that would not load back.
    """

    def __init__(self, outline: bytes, memo_used: int, marked: MarkedTensors) -> None:
        self._outline, self._marked = outline, marked
        self._to_come = TensorEmitter(memo_used).tensors(marked)
        self._tensors: list[bytes] = []

    def measure(self, array_count: int) -> int:
        """Return the length that the finished parts will have together, without making them."""
        marks_bytes = len(self._marked.keys) * len(_MARK_BYTES)
        marks_bytes += array_count * len(_ARRAY_MARK_BYTES)
        return len(self._outline) - marks_bytes + TensorEmitter.size_bytes(self._marked)

    def advance(self, tensor_count: int) -> None:
        self._tensors += islice(self._to_come, tensor_count)

    def finish(self, paced: Callable[[Iterable[bytes]], Iterable[bytes]] = iter) -> list[bytes]:
        """Return the pickle, cut where arrays belong. ``paced`` wraps the loop over the tensors."""
        self._tensors += paced(self._to_come)
        between = self._outline.split(_MARK_BYTES)
        pieces = [b""] * (2 * len(between) - 1)
        pieces[::2], pieces[1::2] = between, self._tensors
        return b"".join(pieces).split(_ARRAY_MARK_BYTES)


def capture(
    obj: object, pickle_module: Any = pickle, protocol: int | None = None
) -> tuple[CapturedObject, Contents]:
    """Capture the object. If a ``protocol`` is named, the pickle keeps strictly to it."""
    outline, storages = io.BytesIO(), _StorageKeys()
    tensors, arrays, memo_used = list[Tensor](), list[Elements](), 0
    if pickle_module is pickle and protocol in (None, PROTOCOL):
        # A program that has made arrays a safe global may load its files with torch's restricted
        # unpickler, which reads arrays only in their slow form.
        as_torch = protocol == PROTOCOL or np.ndarray in get_safe_globals()
        kind = _MarkingPickler if as_torch else _ArrayMarkingPickler
        pickler = kind(outline, tensors, arrays, storages)
        pickler.dump(obj)
        memo_used = _memo_used(pickler, outline)
    else:
        protocol = PROTOCOL if protocol is None else protocol
        _dump_unmarked(obj, outline, storages, pickle_module, protocol)
    dtypes = list(map(attrgetter("dtype"), tensors))
    keys = storages.keys(list(map(Tensor.untyped_storage, tensors)), dtypes)
    found = storages.found
    sizes_bytes = list(map(UntypedStorage.nbytes, found))
    on_host = list(map(attrgetter("device"), found)).count(CPU) == len(found)
    locations = ["cpu"] * len(found) if on_host else list(map(_location, found))
    # These loops all run in C. Most tensors have the same facts as some other, so keeping each set
    # of facts once also leaves little for the garbage collector to walk.
    facts: Iterator[Any] = zip(
        dtypes,
        map(locations.__getitem__, keys),
        map(sizes_bytes.__getitem__, keys),
        map(Tensor.storage_offset, tensors),
        map(attrgetter("shape"), tensors),
        map(Tensor.stride, tensors),
        map(attrgetter("requires_grad"), tensors),
        strict=True,
    )
    numbers = defaultdict[TensorFacts, int](count().__next__)
    fact_numbers = list(map(numbers.__getitem__, facts))
    marked = MarkedTensors(list(map(id, tensors)), keys, fact_numbers, list(numbers))
    captured = CapturedObject(sizes_bytes, on_host, outline.getvalue(), memo_used, marked)
    return captured, Contents(found, arrays)


def _memo_used(pickler: pickle.Pickler, file: io.BytesIO) -> int:
    """Return how many slots of its memo the pickler has used, and leave its file as it was.

    The memo gives its length only through a slow copy. So a new list is pickled, which takes the
    next slot and writes that slot's number.
    """
    end = file.tell()
    pickler.dump([])
    file.seek(end)
    written = list(pickletools.genops(file))
    file.truncate(end)
    (slot,) = (argument for opcode, argument, _ in written if opcode.name.endswith("PUT"))
    assert isinstance(slot, int)
    return slot


def _location(storage: UntypedStorage) -> str:
    return "cpu" if storage.device == CPU else location_tag(storage)


class _StorageKeys:
    """Gives each storage one key, however many tensors view it."""

    def __init__(self) -> None:
        self.found: list[UntypedStorage] = []
        self._dtypes: list[torch.dtype] = []
        self._keys: dict[int, int] = {}

    def keys(self, storages: list[UntypedStorage], dtypes: list[torch.dtype]) -> Sequence[int]:
        """Return what ``key`` would for each storage. It is faster if none is shared."""
        first = len(self.found)
        keys = range(first, first + len(storages))
        fresh = dict(zip(map(attrgetter("_cdata"), storages), keys, strict=True))
        if len(fresh) < len(storages) or not fresh.keys().isdisjoint(self._keys.keys()):
            return list(map(self.key, storages, dtypes))
        self._keys |= fresh
        self.found += storages
        self._dtypes += dtypes
        return keys

    def key(self, storage: UntypedStorage, dtype: torch.dtype) -> int:
        new_key = len(self.found)
        key = self._keys.setdefault(storage._cdata, new_key)
        if key != new_key:
            if stored_as(dtype) == stored_as(self._dtypes[key]):
                return key
            if storage.nbytes():
                # torch.load would give every view the first one's dtype. torch.save refuses too.
                raise RuntimeError(
                    f"Cannot save tensors that view the same data as {self._dtypes[key]} and as "
                    f"{dtype}. Clone one of them."
                )
        self.found.append(storage)
        self._dtypes.append(dtype)
        return new_key

    def reference(self, obj: Any) -> object:
        """Return the persistent ID that ``torch.save`` gives a storage, or ``None`` for anything else."""
        if isinstance(obj, TypedStorage):
            kind = getattr(torch, obj._pickle_storage_type())  # type: ignore[no-untyped-call]
            storage, dtype = obj._untyped_storage, obj.dtype
        elif isinstance(obj, UntypedStorage):
            kind, storage, dtype = UntypedStorage, obj, torch.uint8
        else:
            return None
        key = self.key(storage, dtype)
        return ("storage", kind, str(key), _location(storage), storage.nbytes() // dtype.itemsize)


_ORDINARY_DTYPES = frozenset({*storage_classes(), *torch.storage._new_dtypes()})
#: A tensor of one of these is not quantized, and is its own conjugate.
_REAL_DTYPES = frozenset(
    dtype for dtype in _ORDINARY_DTYPES if not (dtype.is_complex or "torch.q" in str(dtype))
)


def _is_dense(tensor: Tensor) -> bool:
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and tensor.dtype in _ORDINARY_DTYPES
        and not (tensor.is_quantized or tensor.is_nested)
    )


def _check_dense(tensor: Tensor) -> None:
    view = (int(tensor.storage_offset()), tensor.shape, tensor.stride())
    check_loadable(tensor.dtype, tensor.untyped_storage().nbytes(), *view)


class _MarkingPickler(pickle.Pickler):
    """A pickler that writes a mark for each ordinary tensor, and a reference for each bare storage."""

    def __init__(
        self,
        file: io.BytesIO,
        tensors: list[Tensor],
        arrays: list[Elements],
        storages: _StorageKeys,
    ) -> None:
        super().__init__(file, PROTOCOL)
        self._add_tensor = tensors.append
        self._arrays = arrays
        self._storages = storages

    def persistent_id(self, obj: Any) -> object:
        kind = type(obj)
        if kind is Tensor:
            # Each question to a tensor adds to the stall, so the usual tensor is asked the fewest.
            real = (
                obj.dtype in _REAL_DTYPES
                and (obj.is_cpu or obj.is_cuda)
                and obj.layout is torch.strided
                and not obj.is_nested
            )
            if not (real or _is_dense(obj)):
                return None
            conjugate = not real and obj.is_conj()
            if conjugate or obj.is_neg() or obj.__dict__ or obj._backward_hooks:
                _check_dense(obj)
                return None
            self._add_tensor(obj)
            return _MARK
        if kind in _NEVER_TENSORS:
            return None
        if kind is Elements:
            self._arrays.append(obj)
            return _ARRAY_MARK
        return self._storages.reference(obj)


class _ArrayMarkingPickler(_MarkingPickler):
    """A pickler that also leaves out the elements of large arrays."""

    def reducer_override(self, obj: Any) -> Any:
        # isinstance would also accept a proxy that only claims to be an array.
        return array_pickles.reduce(obj) if issubclass(type(obj), np.ndarray) else NotImplemented


def _dump_unmarked(
    obj: object, file: io.BytesIO, storages: _StorageKeys, pickle_module: Any, protocol: int
) -> None:
    """Pickle as ``torch.save`` does, with the caller's module and protocol."""

    def persistent_id(_: object, each: Any) -> object:
        if type(each) is Tensor and _is_dense(each):
            _check_dense(each)
        return storages.reference(each)

    kind = type("Pickler", (pickle_module.Pickler,), {"persistent_id": persistent_id})
    kind(file, protocol=protocol).dump(obj)
    if protocol == 0 and storages.found:
        raise ValueError(
            "Tensors in pickle protocol 0 could not be loaded again. Leave out pickle_protocol."
        )
