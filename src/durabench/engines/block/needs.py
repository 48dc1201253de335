"""What the block engine needs of the machine."""

from durabench.records.sizes import GIB, MIB
from durabench.storage.filesystems import FilesystemSpec, check_mountable
from durabench.system.linux.fuse_device import check_fuse

#: The logs hold the starting state, the saves of one trial, and the save that follows a recovery.
BANKS_IN_LOGS = 5
#: They also hold the filesystem's own writes: a part for each bank, and a part for making it.
_METADATA_FACTOR, _MKFS_BYTES = 1.05, 64 * MIB
#: The filesystem is made far larger than any trial, since only what is written takes any room.
_LEAST_DISK_GIB, _BANKS_ON_DISK = 8, 12


def check_available(filesystem: FilesystemSpec) -> None:
    """Raise ``UntestableError``, with the remedy, if this machine lacks what the engine needs."""
    check_mountable(filesystem)
    check_fuse()


def disk_needed_bytes(filesystem: FilesystemSpec, size_bytes: int) -> int:
    """Return the most scratch disk that a search holds at once, besides the recordings it keeps."""
    copies = 2 if "data=journal" in filesystem.options else 1
    return int(copies * BANKS_IN_LOGS * size_bytes * _METADATA_FACTOR) + _MKFS_BYTES


def apparent_disk_bytes(size_bytes: int) -> int:
    """Return the size of the disk that the filesystem sees."""
    return (_LEAST_DISK_GIB + _BANKS_ON_DISK * size_bytes // GIB) * GIB
