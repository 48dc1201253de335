"""Cuts a tensor or a numpy array into small pieces, so that it can be packed without a full copy."""

from collections.abc import Iterator
from typing import Any, TypeVar

from numpy.typing import NDArray
from torch import Tensor

_Array = TypeVar("_Array", Tensor, NDArray[Any])

#: A packed piece of this size is still in the processor's cache when it is copied on.
PIECE_BYTES = 1 << 20


def pieces(array: _Array, most_bytes: int = PIECE_BYTES) -> Iterator[_Array]:
    """Yield views of the array which, one after another, hold its elements in row-major order.

    None is larger than ``most_bytes``, unless a single element is.
    """
    if array.nbytes <= most_bytes or not array.ndim:
        yield array
        return
    rows = most_bytes // (array.nbytes // len(array))
    if rows:
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for index in range(len(array)):
            yield from pieces(array[index, ...], most_bytes)
