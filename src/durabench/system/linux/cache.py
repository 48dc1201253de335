"""Flushes the files under one directory, and drops them from the page cache.

A timed load must read from the storage and not from memory. Dropping all of the host's caches would
disturb other programs, so only durabench's own files are evicted, one by one.
"""

import ctypes
import errno
import mmap
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from durabench.checkpoint.files import flush_file
from durabench.system.linux.libc import LIBC
from durabench.system.linux.mount_table import mount_of

LIBC.mmap.restype = ctypes.c_void_p
LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
LIBC.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
_MAP_FAILED = ctypes.c_void_p(-1).value
#: The errors by which a filesystem says that it has no flush for a file, or none for a directory.
_NO_SUCH_FLUSH = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}
_NO_DIRECTORY_FLUSH = _NO_SUCH_FLUSH | {errno.EBADF, errno.EACCES, errno.EPERM}
_EVICTION_PAUSES_S = (0, 0.01, 0.1)
_STAT_BLOCK_BYTES = 512
#: These filesystems keep data in memory of their own, which fadvise cannot drop nor mincore see.
_OWN_CACHE = {"zfs", "gpfs", "tmpfs", "ramfs"}


def _entries(directory: str | Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yield every path under ``directory``, children first. Skip any that is deleted meanwhile."""
    try:
        with os.scandir(directory) as listing:
            entries = list(listing)
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        try:
            status = entry.stat(follow_symlinks=False)
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from _entries(entry.path)
        yield entry.path, status


def flush_tree(directory: Path) -> None:
    """Make ``directory`` and everything under it durable.

    A failed flush raises and is never retried, since a retry can succeed although the data is lost.
    """
    for path, status in _entries(directory):
        if stat.S_ISREG(status.st_mode):
            _flush_path(path, tolerated=_NO_SUCH_FLUSH)
        elif stat.S_ISDIR(status.st_mode):
            _flush_path(path, tolerated=_NO_DIRECTORY_FLUSH)
    _flush_path(directory, tolerated=_NO_DIRECTORY_FLUSH)


def _flush_path(path: str | Path, tolerated: set[int]) -> None:
    """Flush a file or directory if it still exists, and ignore the errnos in ``tolerated``."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return
    try:
        flush_file(descriptor)
    except OSError as error:
        if error.errno not in tolerated:
            raise
    finally:
        os.close(descriptor)


def evict_tree(directory: Path) -> bool:
    """Drop the files under ``directory`` from the page cache, and return whether every page went.

    Flush the files first, because the kernel does not drop dirty pages.
    """
    mount = mount_of(directory)
    if sys.platform != "linux" or (mount and mount.filesystem in _OWN_CACHE):
        return False
    files = [path for path, status in _entries(directory) if stat.S_ISREG(status.st_mode)]
    # A page that is being read ahead or written back cannot be dropped yet, so try a few times.
    for pause_s in _EVICTION_PAUSES_S:
        time.sleep(pause_s)
        files = [path for path in files if not _evict(path)]
        if not files:
            return True
    return False


def _evict(path: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return cached_pages(file.fileno()) == 0
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def cached_pages(descriptor: int) -> int | None:
    """Return how many of a file's pages are in memory, or ``None`` if the filesystem will not say."""
    size_bytes = os.fstat(descriptor).st_size
    if not size_bytes:
        return 0
    address = LIBC.mmap(None, size_bytes, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        return None
    try:
        pages = ctypes.create_string_buffer(-(-size_bytes // mmap.PAGESIZE))
        if LIBC.mincore(address, size_bytes, pages):
            return None
        return len(pages) - pages.raw.count(0)
    finally:
        LIBC.munmap(address, size_bytes)


def disk_usage_bytes(directory: Path) -> int:
    """Return the disk space that the files under ``directory`` take. Hard links count once."""
    by_file: dict[tuple[int, int] | str, int] = {}
    with suppress(OSError):
        for path, status in _entries(directory):
            if not stat.S_ISDIR(status.st_mode):
                # Even a file with one link is seen twice if it is renamed during the walk.
                key = (status.st_dev, status.st_ino) if status.st_ino else path
                by_file[key] = status.st_blocks * _STAT_BLOCK_BYTES
    return sum(by_file.values())
