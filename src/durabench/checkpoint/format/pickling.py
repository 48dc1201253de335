"""Splits an object into the pickle that ``torch.load`` expects and the storages that it refers to.

Torch takes tens of microseconds to pickle a tensor, which is longer than it takes to copy a small
one. So the pickler only leaves a mark in the place of each ordinary tensor.
``CapturedObject.pickle`` later replaces each mark with that tensor's pickle, and a background save
does so after the caller has gone on. Any other kind of tensor is pickled at once, by its own
``__reduce_ex__``.
"""

import io
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, TypedStorage, UntypedStorage
from torch.serialization import location_tag

from durabench.checkpoint.format.tensor_pickles import (
    PROTOCOL,
    TensorEmitter,
    check_loadable,
    storage_classes,
    stored_as,
)
from durabench.checkpoint.io.memory import CPU

# The mark is random, so that no user's data can contain it. It is a number because the pickler
# writes a number out in full every time, and never as a reference to an earlier one.
_MARK = int.from_bytes(b"\x01" + os.urandom(16))
_MARK_BYTES = pickle.dumps(_MARK, PROTOCOL)[2:-1] + pickle.BINPERSID
_NEVER_TENSORS = frozenset({str, int, float, bool, tuple, list, dict, type(None)})


@dataclass(frozen=True)
class _MarkedTensors:
    """The marked tensors, with one list for each fact. That is several times faster to gather."""

    identities: list[int]
    keys: list[int]
    dtypes: list[torch.dtype]
    offsets: list[int]
    shapes: list[torch.Size]
    strides: list[tuple[int, ...]]
    requires_grad: list[bool]


@dataclass(frozen=True)
class CapturedObject:
    """Everything about an object but its tensors' contents. Later changes to it have no effect here."""

    sizes_bytes: list[int]
    _locations: list[str]
    _outline: bytes
    _memo_used: int
    _marked: _MarkedTensors

    def on_host(self) -> bool:
        return self._locations.count("cpu") == len(self._locations)

    def pickle(self, paced: Callable[[Iterable[bytes]], Iterable[bytes]] = iter) -> bytes:
        """Return the finished pickle. ``paced`` wraps the loop over the tensors."""
        first, *between = self._outline.split(_MARK_BYTES)
        parts = [first]
        for tensor, following in zip(paced(self._tensors()), between, strict=True):
            parts += (tensor, following)
        return b"".join(parts)

    def _tensors(self) -> Iterator[bytes]:
        marked, emitter = self._marked, TensorEmitter(self._memo_used)
        geometry = zip(
            marked.offsets, marked.shapes, marked.strides, marked.requires_grad, strict=True
        )
        rows = zip(marked.identities, marked.keys, marked.dtypes, geometry, strict=True)
        for identity, key, dtype, view in rows:
            facts = (dtype, self._locations[key], self.sizes_bytes[key], *view)
            yield emitter.tensor(identity, key, facts)


def capture(obj: object) -> tuple[CapturedObject, list[UntypedStorage]]:
    """Capture the object, and also return its storages in the order of their keys.

    The storages are not copies: they are the memory of the live tensors.
    """
    outline, tensors, storages = io.BytesIO(), list[Tensor](), _StorageKeys()
    pickler = _Pickler(outline, tensors, storages)
    pickler.dump(obj)
    dtypes = [tensor.dtype for tensor in tensors]
    marked = _MarkedTensors(
        identities=list(map(id, tensors)),
        keys=list(map(storages.key, map(Tensor.untyped_storage, tensors), dtypes)),
        dtypes=dtypes,
        offsets=list(map(Tensor.storage_offset, tensors)),  # type: ignore[arg-type]
        shapes=[tensor.shape for tensor in tensors],
        strides=[tensor.stride() for tensor in tensors],
        requires_grad=[tensor.requires_grad for tensor in tensors],
    )
    found = storages.found
    sizes_bytes = list(map(UntypedStorage.nbytes, found))
    locations = list(map(_location, found))
    memo_used = len(pickler.memo.copy())
    return CapturedObject(sizes_bytes, locations, outline.getvalue(), memo_used, marked), found


def _location(storage: UntypedStorage) -> str:
    return "cpu" if storage.device == CPU else location_tag(storage)


class _StorageKeys:
    """Gives each storage one key, however many tensors view it."""

    def __init__(self) -> None:
        self.found: list[UntypedStorage] = []
        self._dtypes: list[torch.dtype] = []
        self._keys: dict[int, int] = {}

    def key(self, storage: UntypedStorage, dtype: torch.dtype) -> int:
        count = len(self.found)
        key = self._keys.setdefault(storage._cdata, count)
        if key != count:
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
        return count


class _Pickler(pickle.Pickler):
    """A pickler that writes a mark for each ordinary tensor, and a reference for each bare storage."""

    def __init__(self, file: io.BytesIO, tensors: list[Tensor], storages: _StorageKeys) -> None:
        super().__init__(file, PROTOCOL)
        self._tensors = tensors
        self._storages = storages
        newer = torch.storage._new_dtypes()
        self._dtypes = {*storage_classes(), *newer}

    def persistent_id(self, obj: Any) -> object:
        kind = type(obj)
        if kind in _NEVER_TENSORS:
            return None
        if kind is Tensor:
            if (
                (obj.is_cpu or obj.is_cuda)
                and obj.layout is torch.strided
                and obj.dtype in self._dtypes
                and not (obj.is_quantized or obj.is_nested)
            ):
                if not (obj.is_conj() or obj.is_neg() or obj.__dict__ or obj._backward_hooks):
                    self._tensors.append(obj)
                    return _MARK
                view = (obj.storage_offset(), obj.shape, obj.stride())
                check_loadable(obj.dtype, obj.untyped_storage().nbytes(), *view)
        elif isinstance(obj, TypedStorage):
            storage_class = getattr(torch, obj._pickle_storage_type())  # type: ignore[no-untyped-call]
            return self._reference(obj._untyped_storage, storage_class, obj.dtype)
        elif isinstance(obj, UntypedStorage):
            return self._reference(obj, UntypedStorage, torch.uint8)
        return None

    def _reference(self, storage: UntypedStorage, kind: type, dtype: torch.dtype) -> object:
        key = self._storages.key(storage, dtype)
        return ("storage", kind, str(key), _location(storage), storage.nbytes() // dtype.itemsize)
