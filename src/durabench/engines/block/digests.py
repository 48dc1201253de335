"""Recognises crash states that hold the same files, so that one verdict can serve for them all.

Reading every file through the simulated disk would take longer than mounting it. So where the
filesystem says which blocks hold a file, its bytes are known by where the logs have those blocks.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from durabench.records.sizes import MIB
from durabench.system.linux.file_extents import FileExtent, file_extents

#: Takes ranges of the disk. For each it returns a value that only equal bytes can have, or ``None``.
Identify = Callable[[list[range]], list[object | None]]

_BUFFER = memoryview(bytearray(MIB))


def tree_digest(directory: Path, identify: Identify | None = None) -> bytes | None:
    """Hash all that a loader could go by, or return ``None`` if any of it is unreadable.

    Pass ``identify`` only for a filesystem that was just mounted, and so has no file data in memory.
    """
    facts: list[object] = []
    files: dict[str, list[FileExtent] | None] = {}
    try:
        for path, status in _walk(str(directory)):
            facts += [path, status.st_mode, status.st_size, status.st_mtime_ns]
            facts += [status.st_nlink, status.st_uid, status.st_gid, _attributes(path)]
            if stat.S_ISLNK(status.st_mode):
                facts.append(os.readlink(path))
            elif stat.S_ISREG(status.st_mode):
                files[path] = _extents(path, status.st_size) if identify else None
        ranges = [
            range(extent.device_offset, extent.device_offset + extent.size_bytes)
            for extents in files.values()
            for extent in extents or ()
        ]
        identities = iter(identify(ranges) if identify else ())
        for path, extents in files.items():
            parts = [(extent.file_offset, next(identities)) for extent in extents or ()]
            known = extents is not None and all(identity is not None for _, identity in parts)
            facts.append(parts if known else _contents_digest(path))
    except OSError:
        return None
    return xxhash.xxh3_128_digest(ascii(facts).encode())


def _walk(directory: str) -> Iterator[tuple[str, os.stat_result]]:
    pending = [directory]
    while pending:
        path = pending.pop()
        status = os.lstat(path)
        yield path, status
        if stat.S_ISDIR(status.st_mode):
            pending += [f"{path}/{name}" for name in sorted(os.listdir(path))]


def _extents(path: str, size_bytes: int) -> list[FileExtent] | None:
    with open(path, "rb", buffering=0) as file:
        return file_extents(file.fileno(), size_bytes)


def _contents_digest(path: str) -> bytes:
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while length := file.readinto(_BUFFER):
            digest.update(_BUFFER[:length])
    return digest.digest()


def _attributes(path: str) -> list[tuple[str, bytes]]:
    with suppress(OSError):
        names = sorted(os.listxattr(path, follow_symlinks=False))
        return [(name, os.getxattr(path, name, follow_symlinks=False)) for name in names]
    return []
