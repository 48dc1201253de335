"""Splits an object into the pickle that ``torch.load`` expects and the storages that it refers to.

Torch takes tens of microseconds to pickle a tensor, which is longer than it takes to copy a small
one. So the pickler only leaves a mark in the place of each ordinary tensor.
``CapturedObject.pickle`` later replaces each mark with that tensor's pickle, and a background save
does so after the caller has gone on. Any other kind of tensor is pickled at once, by its own
``__reduce_ex__``.

The elements of a large numpy array get a mark of a second kind, at which the finished pickle is cut.
Marks can be replaced only in a pickle of protocol 2 from Python's own pickler, so no other has any.
"""

import io
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, TypedStorage, UntypedStorage
from torch.serialization import get_safe_globals, location_tag

from durabench.checkpoint.format import array_pickles
from durabench.checkpoint.format.array_pickles import Elements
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
    """Everything about an object but its ``Contents``. Later changes to it have no effect here."""

    sizes_bytes: list[int]
    _locations: list[str]
    _outline: bytes
    _memo_used: int
    _marked: _MarkedTensors

    def on_host(self) -> bool:
        return self._locations.count("cpu") == len(self._locations)

    def pickle(self, paced: Callable[[Iterable[bytes]], Iterable[bytes]] = iter) -> list[bytes]:
        """Return the pickle, cut where arrays belong. ``paced`` wraps the loop over the tensors."""
        first, *between = self._outline.split(_MARK_BYTES)
        parts = [first]
        for tensor, following in zip(paced(self._tensors()), between, strict=True):
            parts += (tensor, following)
        return b"".join(parts).split(_ARRAY_MARK_BYTES)

    def _tensors(self) -> Iterator[bytes]:
        marked, emitter = self._marked, TensorEmitter(self._memo_used)
        geometry = zip(
            marked.offsets, marked.shapes, marked.strides, marked.requires_grad, strict=True
        )
        rows = zip(marked.identities, marked.keys, marked.dtypes, geometry, strict=True)
        for identity, key, dtype, view in rows:
            facts = (dtype, self._locations[key], self.sizes_bytes[key], *view)
            yield emitter.tensor(identity, key, facts)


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
        memo_used = len(pickler.memo.copy())
    else:
        protocol = PROTOCOL if protocol is None else protocol
        _dump_unmarked(obj, outline, storages, pickle_module, protocol)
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
    captured = CapturedObject(sizes_bytes, locations, outline.getvalue(), memo_used, marked)
    return captured, Contents(found, arrays)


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


@cache
def _ordinary_dtypes() -> frozenset[torch.dtype]:
    return frozenset({*storage_classes(), *torch.storage._new_dtypes()})


def _is_dense(tensor: Tensor) -> bool:
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and tensor.dtype in _ordinary_dtypes()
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
        self._tensors = tensors
        self._arrays = arrays
        self._storages = storages

    def persistent_id(self, obj: Any) -> object:
        kind = type(obj)
        if kind in _NEVER_TENSORS:
            return None
        if kind is Tensor:
            if _is_dense(obj):
                if not (obj.is_conj() or obj.is_neg() or obj.__dict__ or obj._backward_hooks):
                    self._tensors.append(obj)
                    return _MARK
                _check_dense(obj)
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
