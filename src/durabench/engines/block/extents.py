"""A disk as a map onto the logs that hold its bytes, so that building one moves no data."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple


class Extent(NamedTuple):
    start: int
    end: int
    #: Which log holds the bytes, and where in it they begin.
    log: int
    log_offset: int

    def part(self, start: int, end: int) -> "Extent":
        return Extent(start, end, self.log, self.log_offset + start - self.start)


class ExtentMap:
    """Sorted, and without overlaps. What no extent covers reads as zeros."""

    def __init__(self) -> None:
        self._extents: list[Extent] = []
        self._starts: list[int] = []

    def __len__(self) -> int:
        return len(self._extents)

    def copy(self) -> "ExtentMap":
        other = ExtentMap()
        other._extents, other._starts = self._extents.copy(), self._starts.copy()
        return other

    def put(self, extent: Extent) -> None:
        index = self.clear(extent.start, extent.end)
        if index:
            before = self._extents[index - 1]
            if before.end == extent.start and before.part(extent.start, extent.end) == extent:
                self._extents[index - 1] = before._replace(end=extent.end)
                return
        self._extents.insert(index, extent)
        self._starts.insert(index, extent.start)

    def clear(self, start: int, end: int) -> int:
        """Zeroes a range, and returns the index of the first extent beyond it."""
        low, high = self._span(start, end)
        if low == high:
            return low
        first, last = self._extents[low], self._extents[high - 1]
        before = [first.part(first.start, start)] if first.start < start else []
        after = [last.part(end, last.end)] if last.end > end else []
        self._extents[low:high] = before + after
        self._starts[low:high] = [extent.start for extent in before + after]
        return low + len(before)

    def within(self, start: int, end: int) -> Iterator[Extent]:
        low, high = self._span(start, end)
        for extent in self._extents[low:high]:
            yield extent.part(max(start, extent.start), min(end, extent.end))

    def _span(self, start: int, end: int) -> tuple[int, int]:
        low = bisect_right(self._starts, start)
        if low and self._extents[low - 1].end > start:
            low -= 1
        return low, bisect_left(self._starts, end)
