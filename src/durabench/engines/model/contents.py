"""A file's contents as references into the data file, so that states compare without being read."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from durabench.engines.model.trace import Resize, Write

#: Start and end in the file, and start in the data file, in bytes. What no extent covers is zeros.
Extent = tuple[int, int, int]


class FileContents:
    def __init__(self, changes: Iterable[Write | Resize] = ()) -> None:
        self.size_bytes = 0
        self.extents: list[Extent] = []
        for change in changes:
            self.apply(change)

    def apply(self, change: Write | Resize) -> None:
        if isinstance(change, Resize):
            self.resize(change.size_bytes)
            return
        start, end = change.offset_bytes, change.offset_bytes + change.size_bytes
        if change.source_bytes is None:
            self.replace(start, end, [])
        else:
            self.replace(start, end, [(start, end, change.source_bytes)])
            self.size_bytes = max(self.size_bytes, end)

    def resize(self, size_bytes: int) -> None:
        self.extents = self.between(0, size_bytes)
        self.size_bytes = size_bytes

    def between(self, start: int, end: int) -> list[Extent]:
        first, last = self._overlapping(start, end)
        return _clipped(self.extents[first:last], start, end)

    def replace(self, start: int, end: int, extents: list[Extent]) -> None:
        """Puts these extents in place of whatever the range held. The size stays."""
        if start >= end:
            return
        first, last = self._overlapping(start, end)
        old = self.extents[first:last]
        tail = _clipped(old[-1:], end, old[-1][1]) if old else []
        self.extents[first:last] = [*_clipped(old[:1], 0, start), *extents, *tail]

    def merged(self) -> tuple[Extent, ...]:
        """The fewest extents that say the same."""
        extents: list[Extent] = []
        for start, end, source in self.extents:
            if (
                extents
                and extents[-1][1] == start
                and extents[-1][2] - extents[-1][0] == source - start
            ):
                extents[-1] = (extents[-1][0], end, extents[-1][2])
            else:
                extents.append((start, end, source))
        return tuple(extents)

    def _overlapping(self, start: int, end: int) -> tuple[int, int]:
        first = bisect_right(self.extents, start, key=lambda extent: extent[1])
        return first, bisect_left(self.extents, end, first, key=lambda extent: extent[0])


def _clipped(extents: list[Extent], start: int, end: int) -> list[Extent]:
    return [
        (max(first, start), min(last, end), source + max(start - first, 0))
        for first, last, source in extents
        if max(first, start) < min(last, end)
    ]
