"""Remembers which directories have been loaded back after the next save, so that none is loaded twice.

Most crash states differ only in leftovers that the next save replaces. It then leaves the very same
files each time, and a new process that loads them again would learn nothing.
"""

import os
import stat
from collections.abc import Hashable
from pathlib import Path

import xxhash

from durabench.records.sizes import KIB, MIB
from durabench.subjects.directory_copy import attributes_of, listing

_CHUNK_BYTES = 256 * KIB
_MOST_REMEMBERED = 1024
#: Beyond this size, hashing a directory takes longer than the new process that it might save.
_MOST_HASHED_BYTES = 128 * MIB


class Reloads:
    """The loads that have returned the right step in this process or its parents."""

    def __init__(self) -> None:
        self._passed: dict[Hashable, None] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._passed

    def add(self, key: Hashable) -> None:
        self._passed[key] = None
        if len(self._passed) > _MOST_REMEMBERED:
            del self._passed[next(iter(self._passed))]


def contents_digest(directory: Path) -> bytes | None:
    """Hash the names, links, modes and bytes under a directory, and the order of their times.

    It returns ``None`` if there is too much to read, or if something cannot be read.
    """
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
    first_names: dict[int, str] = {}
    try:
        listed = list(listing(directory))
        if sum(status.st_size for _, status in listed) > _MOST_HASHED_BYTES:
            return None
        times_ns = sorted({status.st_mtime_ns for _, status in listed})
        ages = {time_ns: age for age, time_ns in enumerate(times_ns)}
        for name, status in listed:
            path, mode = directory / name, status.st_mode
            names = name, first_names.setdefault(status.st_ino, name)
            target = os.readlink(path) if stat.S_ISLNK(mode) else ""
            facts = mode, status.st_size, ages[status.st_mtime_ns], target, attributes_of(path)
            digest.update(repr((names, facts)).encode())
            if stat.S_ISREG(mode):
                with path.open("rb", buffering=0) as file:
                    while count := file.readinto(buffer):
                        digest.update(buffer[:count])
    except OSError:
        return None
    return digest.digest()
