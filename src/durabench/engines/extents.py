"""Describes the contents of a disk or a file without holding its bytes.

The block and model engines append all written bytes to files called *logs*. An *extent* says that a
range of the disk or file equals a range of a log. A crash state is then only a list of extents, so
building or comparing one moves no data.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Extent(NamedTuple):
    """The bytes from ``start`` up to ``end``, which lie at ``log_offset`` in log number ``log``."""

    start: int
    end: int
    log: int
    log_offset: int

    def part(self, start: int, end: int) -> "Extent":
        """Return the extent for another range, with the same mapping onto the log."""
        return Extent(start, end, self.log, self.log_offset + start - self.start)

    def continues(self, earlier: "Extent") -> bool:
        """Return whether this extent starts where another ends, both here and in the log."""
        return (
            earlier.end == self.start
            and earlier.log == self.log
            and earlier.log_offset - earlier.start == self.log_offset - self.start
        )


class ExtentMap:
    """Extents in order, with no overlaps. A range that no extent covers reads as zeros.

    Neighbours are always joined where they can be, so equal mappings have equal extents.
    """

    def __init__(self, extents: Iterable[Extent] = ()) -> None:
        """Start empty, or with the extents of another map."""
        self._extents = list(extents)
        #: The start of each extent, kept apart because bisecting plain numbers is faster.
        self._starts = [extent.start for extent in self._extents]

    def __len__(self) -> int:
        return len(self._extents)

    def __iter__(self) -> Iterator[Extent]:
        return iter(self._extents)

    def copy(self) -> "ExtentMap":
        other = ExtentMap()
        other._extents, other._starts = self._extents.copy(), self._starts.copy()
        return other

    def put(self, extent: Extent) -> None:
        """Make the extent's range hold the extent, in place of whatever it held."""
        if extent.start >= extent.end:
            return
        extents = self._extents
        low = high = self._cut_out(extent.start, extent.end)
        if high < len(extents) and extents[high].continues(extent):
            extent = extent.part(extent.start, extents[high].end)
            high += 1
        if low and extent.continues(extents[low - 1]):
            low -= 1
            extent = extent.part(extents[low].start, extent.end)
        extents[low:high] = [extent]
        self._starts[low:high] = [extent.start]

    def clear(self, start: int, end: int) -> None:
        """Make a range read as zeros."""
        if start < end:
            self._cut_out(start, end)

    def truncate(self, end: int) -> None:
        """Make everything from ``end`` onwards read as zeros."""
        if self._extents:
            self.clear(end, self._extents[-1].end)

    def within(self, start: int, end: int) -> Iterator[Extent]:
        """Yield the parts of the extents that lie in a range."""
        low, high = self._overlapping(start, end)
        for extent in self._extents[low:high]:
            yield extent.part(max(start, extent.start), min(end, extent.end))

    def _cut_out(self, start: int, end: int) -> int:
        """Remove a range from the extents, and return the index of the first extent beyond it."""
        low, high = self._overlapping(start, end)
        if low == high:
            return low
        first, last = self._extents[low], self._extents[high - 1]
        before = [first.part(first.start, start)] if first.start < start else []
        after = [last.part(end, last.end)] if last.end > end else []
        self._extents[low:high] = before + after
        self._starts[low:high] = [extent.start for extent in before + after]
        return low + len(before)

    def _overlapping(self, start: int, end: int) -> tuple[int, int]:
        """Return the bounds of the slice of extents that overlap a range."""
        low = bisect_right(self._starts, start)
        if low and self._extents[low - 1].end > start:
            low -= 1
        return low, bisect_left(self._starts, end)
