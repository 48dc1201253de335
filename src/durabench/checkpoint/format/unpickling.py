"""Rebuilds a checkpoint's object around storages that the caller supplies.

``torch.load`` has no hook for that, so this is the one place that uses torch's private loading
code.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import TypedStorage, UntypedStorage, _weights_only_unpickler, serialization

from durabench.checkpoint.format.pickle_record import LoadedPickle

MapLocation = Callable[[Any, str], Any] | torch.device | str | dict[str, str] | None
#: Returns a storage, given its record's name, its size in bytes, its dtype and its original device.
Supplier = Callable[[str, int, torch.dtype, str], UntypedStorage]


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of ``torch.load`` that say how to rebuild the object."""

    map_location: MapLocation
    weights_only: bool
    #: ``None`` stands for Python's own.
    pickle_module: Any = None
    unpickler_arguments: Mapping[str, Any] = field(default_factory=dict)


class OverrunError(Exception):
    """A tensor reaches past the end of the storage that was saved for it."""


def mover(map_location: MapLocation) -> Callable[[UntypedStorage, str], UntypedStorage]:
    """Return a function that moves a storage from the host to where ``torch.load`` would put it."""
    return serialization._get_restore_location(map_location)  # type: ignore[no-untyped-call, no-any-return]


def stay_on_host(origins: Iterable[str], map_location: MapLocation) -> bool:
    """Return whether storages from these devices are sure to stay in the host's memory."""
    if map_location is None or isinstance(map_location, dict):
        return all((map_location or {}).get(origin, origin) == "cpu" for origin in origins)
    return isinstance(map_location, str | torch.device) and str(map_location) == "cpu"


def check_arguments(options: LoadOptions) -> None:
    """Raise ``TypeError`` for an argument that the unpickler does not take, such as a misspelt one."""
    if options.unpickler_arguments:
        try:
            _unpickler(b"", options)
        except TypeError as error:
            names = ", ".join(options.unpickler_arguments)
            limit = " With weights_only, it takes only `encoding`." if options.weights_only else ""
            raise TypeError(f"load passed {names} on to the unpickler: {error}.{limit}") from None


def unpickle(pickled: LoadedPickle, supply: Supplier, options: LoadOptions) -> Any:
    supplied: dict[tuple[str, torch.dtype], TypedStorage] = {}
    sizes_bytes: list[tuple[UntypedStorage, int]] = []
    elements = list(pickled.elements)

    def persistent_load(reference: tuple[Any, ...]) -> TypedStorage | bytes:
        match reference:
            case (_, int(number)):
                return elements[number]
        _, kind, key, location, count = reference
        dtype = torch.uint8 if kind is UntypedStorage else kind.dtype
        if (key, dtype) not in supplied:
            storage = supply(f"data/{key}", count * dtype.itemsize, dtype, location)
            sizes_bytes.append((storage, storage.nbytes()))
            supplied[key, dtype] = TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]
        return supplied[key, dtype]

    unpickler = _unpickler(pickled.code, options)
    unpickler.persistent_load = persistent_load
    # Tensors that have no storage of their own look here for their device.
    serialization._serialization_tls.map_location = options.map_location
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
        getattr(unpickler, "memo", {}).clear()
        elements.clear()
    return result


def check_sparse_tensors() -> None:
    """Validate the sparse tensors that were just unpickled, if the user has turned torch's checks on."""
    torch._utils._validate_loaded_sparse_tensors()  # type: ignore[no-untyped-call]


def forget_sparse_tensors() -> None:
    torch._utils._sparse_tensors_to_validate.clear()


def _unpickler(code: bytes, options: LoadOptions) -> Any:
    kind: Any = _weights_only_unpickler.Unpickler
    if not options.weights_only:
        kind = _trusting((options.pickle_module or pickle).Unpickler)
    return kind(io.BytesIO(code), **{"encoding": "utf-8", **options.unpickler_arguments})


def _trusting(base: Any) -> Any:
    """Return the unpickler for ``weights_only=False``, which runs whatever the pickle names."""

    class TrustingUnpickler(base):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> Any:
            # Torch's storage classes are deprecated, and would warn when asked for their dtype.
            in_torch = module.partition(".")[0] == "torch"
            if in_torch and name in torch.storage._storage_type_to_dtype_map():
                return serialization.StorageType(name)  # type: ignore[no-untyped-call]
            # Torch 1.9 renamed this module, and older files still use its former name.
            return super().find_class("torch._tensor" if module == "torch.tensor" else module, name)

    return TrustingUnpickler
