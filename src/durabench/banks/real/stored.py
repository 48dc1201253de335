"""What every reader returns: descriptions of tensors whose values are still in their files."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from durabench.records.errors import BadInputError

#: A rectangular part of a tensor: the index of its first element, and the bits of its elements.
Piece = tuple[tuple[int, ...], NDArray[Any]]
#: Torch keeps the length of each dimension in a signed 64-bit integer.
_LENGTH_LIMIT = 2**63


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise BadInputError(
            f"it holds the dtype {name}, which torch {torch.__version__} does not have"
        )
    return dtype


def carrier(dtype: torch.dtype) -> np.dtype[Any]:
    """Return a numpy dtype that holds the bits of one element. Numpy lacks many of torch's dtypes."""
    kind = "c" if dtype in (torch.complex64, torch.complex128) else "u"
    return np.dtype(f"{kind}{dtype.itemsize}")


def bits(tensor: torch.Tensor) -> NDArray[Any]:
    """Return an array that shares the memory of a contiguous tensor which is not empty."""
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    return data.view(carrier(tensor.dtype)).reshape(tensor.shape)


def whole(array: NDArray[Any]) -> list[Piece]:
    return [((0,) * array.ndim, array)]


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a real checkpoint."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: Returns its values. Only a distributed checkpoint stores a tensor in more than one piece.
    pieces: Callable[[], Iterable[Piece]]

    def __post_init__(self) -> None:
        if not all(type(length) is int and 0 <= length < _LENGTH_LIMIT for length in self.shape):
            raise BadInputError(f"it is damaged: {self.name} has an impossible shape")

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def under(self, prefix: str) -> "StoredTensor":
        return replace(self, name=f"{prefix}.{self.name}") if prefix else self

    def copy_rows(self, first_row: int, target: torch.Tensor) -> None:
        """Fill ``target`` with as many rows as it has, starting from ``first_row``."""
        if not target.numel():
            return
        out = np.atleast_1d(bits(target))
        for corner, array in self.pieces():
            array = np.atleast_1d(array)
            top = (corner[0] if corner else 0) - first_row
            start, end = max(top, 0), min(top + len(array), len(out))
            if start < end:
                others = zip(corner[1:], array.shape[1:], strict=True)
                place = (slice(start, end), *(slice(at, at + length) for at, length in others))
                out[place] = array[start - top : end - top]


@dataclass
class Contents:
    """What was found in one or more files."""

    tensors: list[StoredTensor] = field(default_factory=list)
    #: The size of those files.
    file_bytes: int = 0
    #: How many tensors were on the meta device. A save writes no data for them.
    meta_tensors: int = 0
    #: Each pickle as inert records, with the prefix of its names. All that is not a tensor is there.
    pickles: list[tuple[str, object]] = field(default_factory=list)

    def add(self, other: "Contents", prefix: str = "") -> None:
        self.tensors += (tensor.under(prefix) for tensor in other.tensors)
        self.file_bytes += other.file_bytes
        self.meta_tensors += other.meta_tensors
        self.pickles += (
            (".".join(filter(None, (prefix, own))), root) for own, root in other.pickles
        )
