"""Turns torch's storages, and the views of them, into tensors that weigh what a save writes.

A storage is a flat run of bytes, and a tensor is a view of one. ``torch.save`` writes each storage
once and in full, whether two tied weights share it or a small slice is its only view.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from durabench.banks.real.stored import Piece, StoredTensor, bits, carrier, whole


@dataclass(frozen=True)
class View:
    """Where a tensor's elements lie in its storage. The offset and strides count elements."""

    name: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    #: Operations that torch has put off until the values are read: "conj", "neg" or both.
    pending: tuple[str, ...] = ()

    def byte_range(self) -> tuple[int, int] | None:
        """Return the bytes that it covers, or ``None`` if it skips or repeats some."""
        count = 1
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != count:
                return None
            count *= length
        return self.offset * self.dtype.itemsize, (self.offset + count) * self.dtype.itemsize


@dataclass
class SavedStorage:
    """One storage of a file, and the views of it."""

    name: str
    dtype: torch.dtype
    size_bytes: int
    views: list[View] = field(default_factory=list)

    def counted_views(self) -> list[View]:
        """Return views that hold each byte exactly once, or else one flat view of all the bytes."""
        empty = [view for view in self.views if not math.prod(view.shape)]
        by_range: dict[tuple[int, int], View] = {}
        for view in self.views:
            if math.prod(view.shape) and (covered := view.byte_range()):
                by_range.setdefault(covered, view)
        chosen, end = [], 0
        # Of the views that start at the same byte, the longest comes first.
        for first, last in sorted(by_range, key=lambda covered: (covered[0], -covered[1])):
            if first == end:
                chosen.append(by_range[first, last])
                end = last
        if end == self.size_bytes:
            return chosen + empty
        dtype = self.views[0].dtype if self.views else self.dtype
        if self.size_bytes % dtype.itemsize:
            dtype = torch.uint8
        return [View(self.name, dtype, 0, (self.size_bytes // dtype.itemsize,), (1,))]


def stored(view: View, data: Callable[[], NDArray[np.uint8]], big_endian: bool) -> StoredTensor:
    """Return the tensor for a view of the storage whose bytes ``data`` returns."""

    def pieces() -> list[Piece]:
        size = view.dtype.itemsize
        element = carrier(view.dtype).newbyteorder(">" if big_endian else "<")
        strides = [stride * size for stride in view.strides]
        array: NDArray[Any] = np.ndarray(view.shape, element, data(), view.offset * size, strides)
        if not view.pending:
            return whole(array)
        tensor = torch.empty(view.shape, dtype=view.dtype)
        bits(tensor)[...] = array
        if "conj" in view.pending:
            tensor.conj_physical_()
        if "neg" in view.pending:
            tensor.neg_()
        return whole(bits(tensor))

    return StoredTensor(view.name, view.dtype, view.shape, pieces)
