"""Recognises crash states that hold the same files, so that one verdict can serve for them all."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import xxhash

from durabench.records.sizes import MIB

_BUFFER = memoryview(bytearray(MIB))


def tree_digest(directory: Path) -> bytes | None:
    """Hash all that a loader could go by, or return ``None`` if any of it is unreadable."""
    digest = xxhash.xxh3_128()
    pending = [directory]
    try:
        while pending:
            path = pending.pop()
            status = path.lstat()
            facts: list[object] = [
                path,
                status.st_mode,
                status.st_size,
                status.st_mtime_ns,
            ]
            facts += [status.st_nlink, status.st_uid, status.st_gid, _attributes(path)]
            if stat.S_ISLNK(status.st_mode):
                facts.append(os.readlink(path))
            digest.update(ascii(facts).encode())
            if stat.S_ISDIR(status.st_mode):
                pending += sorted(path.iterdir())
            elif stat.S_ISREG(status.st_mode):
                with path.open("rb", buffering=0) as file:
                    while length := file.readinto(_BUFFER):
                        digest.update(_BUFFER[:length])
    except OSError:
        return None
    return digest.digest()


def _attributes(path: Path) -> list[tuple[str, bytes]]:
    with suppress(OSError):
        names = sorted(os.listxattr(path, follow_symlinks=False))
        return [(name, os.getxattr(path, name, follow_symlinks=False)) for name in names]
    return []
