"""Asks a filesystem where on its device a file's bytes lie, with the FIEMAP ioctl."""

import fcntl
import struct
from typing import NamedTuple

# The request, layouts and flags are those of linux/fiemap.h.
_FIEMAP = 0xC020660B
#: The range asked about, flags, the number of extents returned, and the room for them.
_HEADER = struct.Struct("=QQIII4x")
#: The offset in the file and on the device, the length, and flags.
_EXTENT = struct.Struct("=QQQ16xI12x")
_LAST, _UNWRITTEN, _MERGED, _SHARED = 0x1, 0x800, 0x1000, 0x2000
_EXTENTS_PER_CALL = 64


class FileExtent(NamedTuple):
    """A range of a file that is stored in one piece."""

    file_offset: int
    device_offset: int
    size_bytes: int


def file_extents(descriptor: int, size_bytes: int) -> list[FileExtent] | None:
    """Return where the first ``size_bytes`` of a file lie. What is left out reads as zeros.

    It returns ``None`` if any of them is not plainly on the device, as when it is compressed or lies
    in the inode. It knows nothing of changes that are still in memory.
    """
    extents, offset = [], 0
    while offset < size_bytes:
        buffer = bytearray(_HEADER.size + _EXTENTS_PER_CALL * _EXTENT.size)
        _HEADER.pack_into(buffer, 0, offset, size_bytes - offset, 0, 0, _EXTENTS_PER_CALL)
        try:
            fcntl.ioctl(descriptor, _FIEMAP, buffer)
        except OSError:
            return None
        count = _HEADER.unpack_from(buffer)[3]
        found = buffer[_HEADER.size : _HEADER.size + count * _EXTENT.size]
        for start, device_offset, length, flags in _EXTENT.iter_unpack(found):
            if flags & ~(_LAST | _UNWRITTEN | _MERGED | _SHARED):
                return None
            offset = min(start + length, size_bytes)
            if not flags & _UNWRITTEN:
                extents.append(FileExtent(start, device_offset, offset - start))
        if count < _EXTENTS_PER_CALL:
            break
    return extents
