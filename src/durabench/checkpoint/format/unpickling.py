"""Rebuilds a checkpoint's object around storages that the caller supplies.

``torch.load`` has no hook for that, so this is the one place that uses torch's private loading
code.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import TypedStorage, UntypedStorage, _weights_only_unpickler, serialization

MapLocation = Callable[[Any, str], Any] | torch.device | str | dict[str, str] | None
#: Returns a storage, given its record's name, its size in bytes, its dtype and its original device.
Supplier = Callable[[str, int, torch.dtype, str], UntypedStorage]


class OverrunError(Exception):
    """A tensor reaches past the end of the storage that was saved for it."""


def mover(map_location: MapLocation) -> Callable[[UntypedStorage, str], UntypedStorage]:
    """Return a function that moves a storage from the host to where ``torch.load`` would put it."""
    return serialization._get_restore_location(map_location)  # type: ignore[no-untyped-call, no-any-return]


def unpickle(
    pickled: bytes, supply: Supplier, map_location: MapLocation, weights_only: bool
) -> Any:
    supplied: dict[tuple[str, torch.dtype], TypedStorage] = {}
    sizes_bytes: list[tuple[UntypedStorage, int]] = []

    def persistent_load(reference: tuple[str, Any, str, str, int]) -> TypedStorage:
        _, kind, key, location, count = reference
        dtype = torch.uint8 if kind is UntypedStorage else kind.dtype
        if (key, dtype) not in supplied:
            storage = supply(f"data/{key}", count * dtype.itemsize, dtype, location)
            sizes_bytes.append((storage, storage.nbytes()))
            supplied[key, dtype] = TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]
        return supplied[key, dtype]

    kind = _weights_only_unpickler.Unpickler if weights_only else _TrustingUnpickler
    unpickler: Any = kind(io.BytesIO(pickled), encoding="utf-8")
    unpickler.persistent_load = persistent_load
    # Tensors that have no storage of their own look here for their device.
    serialization._serialization_tls.map_location = map_location
    try:
        result = unpickler.load()
        # If a tensor is too large for its storage, torch grows the storage, and the new part holds
        # whatever was in that memory.
        if any(storage.nbytes() != size_bytes for storage, size_bytes in sizes_bytes):
            raise OverrunError
    finally:
        serialization._serialization_tls.map_location = None
        # The unpickler refers to itself, and would keep the tensors until a garbage collection.
        supplied.clear()
        sizes_bytes.clear()
        unpickler.memo.clear()
    return result


def check_sparse_tensors() -> None:
    """Validate the sparse tensors that were just unpickled, if the user has turned torch's checks on."""
    torch._utils._validate_loaded_sparse_tensors()  # type: ignore[no-untyped-call]


def forget_sparse_tensors() -> None:
    torch._utils._sparse_tensors_to_validate.clear()


class _TrustingUnpickler(pickle.Unpickler):
    """The unpickler for ``weights_only=False``, which runs whatever the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        # Torch's storage classes are deprecated, and would warn when asked for their dtype.
        in_torch = module.partition(".")[0] == "torch"
        if in_torch and name in torch.storage._storage_type_to_dtype_map():
            return serialization.StorageType(name)  # type: ignore[no-untyped-call]
        # Torch 1.9 renamed this module, and older files still use its former name.
        return super().find_class("torch._tensor" if module == "torch.tensor" else module, name)
