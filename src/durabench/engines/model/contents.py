"""The contents of one modelled file, as extents of the recording's data file."""

import os
from collections.abc import Iterable
from typing import BinaryIO

from durabench.engines.extents import Extent, ExtentMap
from durabench.engines.model.trace import Resize, Write

#: The model keeps all written bytes in one file, so every extent has this log number.
_DATA_FILE = 0


class FileContents:
    """The size and the extents of a file that starts empty and then undergoes these changes."""

    def __init__(self, changes: Iterable[Write | Resize] = ()) -> None:
        self.size_bytes = 0
        self.extents = ExtentMap()
        self.apply(changes)

    def copy(self) -> "FileContents":
        other = FileContents()
        other.size_bytes, other.extents = self.size_bytes, self.extents.copy()
        return other

    def apply(self, changes: Iterable[Write | Resize]) -> None:
        for change in changes:
            if isinstance(change, Resize):
                self.resize(change.size_bytes)
            else:
                self._write(change)

    def resize(self, size_bytes: int) -> None:
        self.extents.truncate(size_bytes)
        self.size_bytes = size_bytes

    def copy_range(self, other: "FileContents", start: int, end: int) -> None:
        """Make a range hold what it holds in ``other``. The file's size does not change."""
        self.extents.clear(start, end)
        for extent in other.extents.within(start, end):
            self.extents.put(extent)

    def _write(self, write: Write) -> None:
        start, end = write.offset_bytes, write.end_bytes
        if write.source_bytes is None:
            self.extents.clear(start, end)
        else:
            self.extents.put(Extent(start, end, _DATA_FILE, write.source_bytes))
            self.size_bytes = max(self.size_bytes, end)


def read_range(extents: ExtentMap, data: BinaryIO, start: int, end: int) -> bytearray:
    """Return the bytes that a modelled file holds in a range. ``data`` is the data file."""
    held = bytearray(end - start)
    for extent in extents.within(start, end):
        part = memoryview(held)[extent.start - start : extent.end - start]
        os.preadv(data.fileno(), [part], extent.log_offset)
    return held
