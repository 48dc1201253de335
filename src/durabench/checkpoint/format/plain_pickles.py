"""Recognises a plain pickle, which can be loaded quickly and before its tensors have been read.

A plain pickle holds only dicts, lists, tuples, numbers, text, and dense tensors and parameters. Most
checkpoints have one. Torch's restricted unpickler is written in Python, and takes longer over a small
tensor than a disk does. Python's own is many times faster, but restricts nothing.

So a pickle has to pass two tests before Python's unpickler is trusted with it. It may use only
instructions that torch's unpickler has. It must then survive a rehearsal, in which every name and
tensor is a stand-in that allows only the use which a plain pickle makes of it. What passes is a part
of what ``weights_only`` allows. Nothing is refused here: any other pickle goes to torch's unpickler.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from durabench.checkpoint.format import pickle_stand_ins as stand_ins
from durabench.checkpoint.format.pickle_stand_ins import Name, TensorFacts
from durabench.checkpoint.format.tensor_pickles import PROTOCOL
from durabench.checkpoint.format.unpickling import LoadOptions, OverrunError, Supplier

#: A longer text ends a match of ``_instructions``, and is skipped by its length.
_SHORT_TEXT_BYTES = 128
#: A match holds the GIL, so it covers no more instructions than this.
_INSTRUCTIONS_A_MATCH = 8192
_NEW_LIST = b"c%b\n%b\n)R" % tuple(map(str.encode, stand_ins.LIST))


class PlainPickle(NamedTuple):
    """A pickle that has proved plain. Only ``examine`` makes one."""

    code: bytes
    #: The storage's key and the facts of each tensor, in the order in which the pickle makes them.
    keys: list[str]
    tensors: list[TensorFacts]

    def unpickle(self, supply: Supplier) -> Any:
        """Return the object. The bytes of its storages are not looked at, nor moved."""
        take = iter(self._make_tensors(supply)).__next__
        names: dict[Name, object] = {
            **stand_ins.dtypes(),
            **dict.fromkeys(stand_ins.storage_dtypes()),
            stand_ins.ORDERED_DICT: OrderedDict,
            stand_ins.PARAMETER: torch._utils._rebuild_parameter,
            stand_ins.TENSOR: lambda *_: take(),
            stand_ins.TENSOR_WITH_DTYPE: lambda *_: take(),
        }
        # The tensors already have their storages, so any cheap function will do for those.
        return _Unpickler(self.code, names, len).load()

    def _make_tensors(self, supply: Supplier) -> list[Tensor]:
        made = []
        # Making a tensor like another is faster than naming its dtype and device.
        like = cache(lambda dtype, device: torch.empty(0, dtype=dtype, device=device))
        storages: dict[tuple[str, torch.dtype], UntypedStorage] = {}
        for key, facts in zip(self.keys, self.tensors, strict=True):
            dtype, stored_as, origin, size_bytes, offset, shape, strides, requires_grad = facts
            storage = storages.get((key, stored_as))
            if storage is None:
                storage = supply(f"data/{key}", size_bytes, stored_as, origin)
                storages[key, stored_as] = storage
            # Torch would move a storage that is too small, perhaps while it is being filled.
            if storage.nbytes() < size_bytes:
                raise OverrunError
            tensor = like(dtype, storage.device).new_empty(0).set_(storage, offset, shape, strides)
            if requires_grad:
                tensor.requires_grad = True
            made.append(tensor)
        return made


def examine(code: bytes, options: LoadOptions, pause: Callable[[], object]) -> PlainPickle | None:
    """Return the pickle if it is plain. ``pause`` is called often, to let other threads run."""
    # Under a dispatch mode, such as that of fake tensors, torch makes its tensors in another way.
    if options.pickle_module or options.unpickler_arguments or torch._C._len_torch_dispatch_stack():
        return None
    if not (rehearsed := _for_rehearsal(code, pause)):
        return None
    rehearsal = stand_ins.Rehearsal(pause)
    try:
        outline = _Unpickler(rehearsed, rehearsal.names(), stand_ins.Storage).load()
    except Exception:
        # Whatever is unusual or wrong, torch's unpickler will deal with it in its own way.
        return None
    if not stand_ins.holds_only_values(outline):
        return None
    return PlainPickle(code, rehearsal.keys, rehearsal.tensors)


@cache
def _instructions(memo_blocks: int) -> re.Pattern[bytes]:
    """Return a pattern for a run of the instructions that a plain pickle has, with their arguments.

    Python's unpickler allocates its whole memo up to the highest slot. So the slots must lie within
    ``memo_blocks`` blocks of 65,536.
    """
    texts = b"|".join(b"\\x%02x\\0\\0\\0.{%d}" % (n, n) for n in range(_SHORT_TEXT_BYTES))
    alternatives = (
        rb"[jJ]....",  # LONG_BINGET, BININT
        rb"[hqK].",  # BINGET, BINPUT, BININT1
        rb"[tRQ)}Nae\x85-\x89]",  # The tuples, REDUCE, BINPERSID, the constants and the appends
        rb"r..[\0-\x%02x]\0" % (memo_blocks - 1),  # LONG_BINPUT
        rb"\((?![eu])",  # MARK. If no item followed it, no target would be checked.
        rb"X(?:%b)" % texts,  # BINUNICODE
        rb"M..",  # BININT2
        # SETITEM and SETITEMS. Python's pickler adds an empty batch after a full one. BUILD may follow,
        # since its state is then a dict.
        rb"[su](?:\(u)?b?",
        rb"G.{8}",  # BINFLOAT
        rb"c(?:torch[._a-z]*|collections)\n\w+\n",  # GLOBAL
    )
    return re.compile(rb"(?s)(?:%b){0,%d}+" % (b"|".join(alternatives), _INSTRUCTIONS_A_MATCH))


def _for_rehearsal(code: bytes, pause: Callable[[], object]) -> bytes | None:
    """Return the pickle with a stand-in for each list, or ``None`` if an instruction is not plain."""
    start = pickle.PROTO + bytes([PROTOCOL])
    if not code.startswith(start):
        return None
    run = _instructions(min(1 << (len(code) >> 16).bit_length(), 256))
    between_lists, copied, at = [], 0, len(start)
    while at < len(code) and (match := run.match(code, at)):
        began, at = at, match.end()
        instruction = code[at : at + 1]
        if instruction == pickle.EMPTY_LIST:
            between_lists.append(code[copied:at])
            copied = at = at + 1
        elif instruction == pickle.BINUNICODE:
            at += 5 + int.from_bytes(code[at + 1 : at + 5], "little")
        elif instruction == pickle.LONG1:
            at += 2 + int.from_bytes(code[at + 1 : at + 2])
        elif instruction == pickle.STOP:
            return _NEW_LIST.join([*between_lists, code[copied:]])
        elif at == began:
            break
        if at - began >= _INSTRUCTIONS_A_MATCH:
            pause()
    return None


class _Unpickler(pickle.Unpickler):
    """Python's unpickler, with only the names that it is given. It imports nothing."""

    def __init__(
        self, code: bytes, names: dict[Name, object], storage: Callable[[Any], object]
    ) -> None:
        # Without a buffer to peek into, the unpickler would call ``read`` for each instruction.
        super().__init__(io.BufferedReader(io.BytesIO(code)))
        self._names = names
        self.persistent_load = storage  # type: ignore[method-assign]

    def find_class(self, module: str, name: str) -> Any:
        return self._names[module, name]
