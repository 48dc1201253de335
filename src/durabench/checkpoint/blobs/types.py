"""The types that a blob can have, and how a tensor of any other dtype is stored as a blob."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Blob = Tensor | bytes
#: A blob's name, its value on the host, and the device that it was saved from. Caffe2's own files can
#: also hold tensors of strings, which come as numpy arrays of ``bytes``.
StoredBlob = tuple[str, Blob | NDArray[Any], str]

DTYPES = (
    torch.float16,
    torch.float32,
    torch.float64,
    torch.bool,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint8,
    torch.uint16,
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def copy_of_array(array: NDArray[Any] | np.generic) -> Tensor:
    """Return a copy as a tensor. Torch needs native byte order and positive strides."""
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def as_blob(name: object, value: object) -> Blob:
    """Return the value as a blob, or raise if it or its name cannot be stored."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"A blob's name must be a string that is not empty, not {name!r}.")
    if isinstance(value, bytes):
        return value
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.name not in map(dtype_name, DTYPES):
            raise _wrong_dtype(name, value.dtype.name)
        value = copy_of_array(value)
    if not isinstance(value, Tensor):
        kind = type(value).__name__
        raise TypeError(f"Blob {name!r} is of type {kind}. Give a tensor, a numpy array or bytes.")
    check_dense(name, value)
    if value.dtype not in DTYPES:
        raise _wrong_dtype(name, dtype_name(value.dtype))
    return value.detach()


def _wrong_dtype(name: str, dtype: str) -> TypeError:
    return TypeError(
        f"Blob {name!r} is {dtype}, and blobs hold only "
        f"{', '.join(map(dtype_name, DTYPES))}. Convert it, or use durabench.save."
    )


def check_dense(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name!r} is not a plain dense tensor. Convert it, or use durabench.save.")
    if tensor.is_meta:
        raise TypeError(f"{name!r} is on the meta device, and has no values to save.")


def flattened(tensor: Tensor) -> Tensor:
    """Return the tensor's values in one dimension. They are copied only if they are not contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A single element counts as contiguous with any stride, but viewing it as another dtype needs a
    # stride of 1.
    return dense.as_strided((dense.numel(),), (1,))


def to_words(tensor: Tensor) -> Tensor:
    """Return the tensor's bits as float32, which minidb stores unchanged.

    Integers would not do, because minidb encodes each as a varint.
    """
    data = flattened(tensor).view(torch.uint8)
    if data.numel() % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-data.numel() % 4)])
    return data.view(torch.float32)


def from_words(words: Tensor, dtype_text: str, shape: Sequence[int]) -> Tensor:
    """Undo ``to_words``."""
    dtype = getattr(torch, dtype_text)
    size_bytes = math.prod(shape) * dtype.itemsize
    return flattened(words).view(torch.uint8)[:size_bytes].view(dtype).reshape(tuple(shape))
