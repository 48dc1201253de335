"""The contents of one modelled file, as extents of the recording's data file."""

from collections.abc import Iterable

from durabench.engines.extents import Extent, ExtentMap
from durabench.engines.model.trace import Resize, Write

#: The model keeps all written bytes in one file, so every extent has this log number.
_DATA_FILE = 0


class FileContents:
    """The size and the extents of a file that starts empty and then undergoes these changes."""

    def __init__(self, changes: Iterable[Write | Resize]) -> None:
        self.size_bytes = 0
        self.extents = ExtentMap()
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
        start, end = write.offset_bytes, write.offset_bytes + write.size_bytes
        if write.source_bytes is None:
            self.extents.clear(start, end)
        else:
            self.extents.put(Extent(start, end, _DATA_FILE, write.source_bytes))
            self.size_bytes = max(self.size_bytes, end)
