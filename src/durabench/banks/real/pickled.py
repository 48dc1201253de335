"""Finds the tensors in one of torch's pickles, wherever they are and whatever holds them.

Only the calls that rebuild a plain tensor are understood. A parameter, a sparse or nested tensor and
a subclass are all pickled as calls that take plain tensors, so their parts are found like any other.
"""

from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from durabench.banks.real.arrays import array_in
from durabench.banks.real.inert import PERSISTENT_ID, Inert, InertUnpickler, origin_of
from durabench.banks.real.naming import named_records
from durabench.banks.real.storages import SavedStorage, View, stored
from durabench.banks.real.stored import Contents, StoredTensor, dtype_named

#: Returns the bytes of one storage.
StorageData = Callable[[], NDArray[np.uint8]]

# A quantized tensor is taken as its integers.
_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
    "QInt32": torch.int32,
    "QInt8": torch.int8,
    "QUInt8": torch.uint8,
    "QUInt4x2": torch.uint8,
    "QUInt2x4": torch.uint8,
    "Untyped": torch.uint8,
}
_WITH_DTYPE = "torch._utils._rebuild_tensor_v3"
_PLAIN = (
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_qtensor",
    _WITH_DTYPE,
)
_META = "torch._utils._rebuild_meta_tensor_no_storage"


def dtype_of(pickled: object) -> torch.dtype:
    return dtype_named(origin_of(pickled).removeprefix("torch."))


def _call(record: Inert) -> tuple[str, tuple[Any, ...]]:
    """Return the function and arguments of a record, looking through the call that makes a subclass."""
    if record.origin.startswith("torch.") and "._rebuild_from_type" in record.origin:
        function, _, arguments, _ = record.arguments
        return origin_of(function), arguments
    return record.origin, record.arguments


class PickledTensors:
    """The tensors of one pickle. The container's reader then says where each storage's bytes are."""

    def __init__(self, file: BinaryIO) -> None:
        self.storages: dict[str, SavedStorage] = {}
        self._arrays: list[StoredTensor] = []
        self._meta_tensors = 0
        self._order: dict[str, int] = {}
        unpickler = InertUnpickler(file)
        self._root = unpickler.load()
        for name, record in named_records(self._root, unpickler.made):
            self._order.setdefault(name, len(self._order))
            function, arguments = _call(record)
            if function in _PLAIN:
                self._add_view(name, function, arguments)
            elif function == PERSISTENT_ID and arguments[0] == "storage":
                self._storage(name, record)
            elif function == _META:
                self._meta_tensors += 1
            elif array := array_in(name, record):
                self._arrays.append(array)

    def contents(self, data: dict[str, StorageData], big_endian: bool = False) -> Contents:
        tensors = [
            stored(view, data[key], big_endian)
            for key, storage in self.storages.items()
            for view in storage.counted_views()
        ]
        ordered = sorted(tensors + self._arrays, key=lambda tensor: self._order[tensor.name])
        return Contents(ordered, meta_tensors=self._meta_tensors, pickles=[("", self._root)])

    def _storage(self, name: str, reference: Inert) -> SavedStorage:
        _, kind, key, _device, count = reference.arguments[:5]
        if str(key) not in self.storages:
            dtype = _STORAGE_DTYPES[origin_of(kind).rpartition(".")[2].removesuffix("Storage")]
            self.storages[str(key)] = SavedStorage(name, dtype, count * dtype.itemsize)
        return self.storages[str(key)]

    def _add_view(self, name: str, function: str, arguments: tuple[Any, ...]) -> None:
        reference, offset, shape, strides = arguments[:4]
        storage = self._storage(name, reference)
        dtype = dtype_of(arguments[6]) if function == _WITH_DTYPE else storage.dtype
        flags = arguments[-1] if isinstance(arguments[-1], dict) else {}
        pending = tuple(flag for flag, is_set in flags.items() if is_set)
        storage.views.append(View(name, dtype, offset, tuple(shape), tuple(strides), pending))
