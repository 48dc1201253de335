"""Finds out which file operations a target refuses, by trying each one that strategies rely on.

Each probe is given a file that exists, and raises ``OSError`` if the target refuses its operation.
"""

import errno
import mmap
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from durabench.checkpoint.files import flush_file
from durabench.system.scratch.folders import remove_tree

#: The size of the direct write, which is a multiple of every alignment that direct I/O asks for.
_BLOCK_BYTES = 64 * 1024


def _rename(existing: Path) -> None:
    taken = existing.with_suffix(".taken")
    taken.write_bytes(b"old")
    os.replace(existing, taken)


def _link(existing: Path) -> None:
    os.link(existing, existing.with_suffix(".link"))


def _symlink(existing: Path) -> None:
    os.symlink(existing.name, existing.with_suffix(".link"))


def _chmod(existing: Path) -> None:
    os.chmod(existing, 0o640)


def _fsync(existing: Path) -> None:
    with open(existing.with_suffix(".new"), "wb", buffering=0) as file:
        file.write(b"new")
        flush_file(file.fileno())


def _dirsync(existing: Path) -> None:
    descriptor = os.open(existing.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        flush_file(descriptor)
    finally:
        os.close(descriptor)


def _direct(existing: Path) -> None:
    if sys.platform != "linux":
        raise OSError(errno.ENOTSUP, "This system has no O_DIRECT")
    descriptor = os.open(
        existing.with_suffix(".new"), os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600
    )
    try:
        with mmap.mmap(-1, _BLOCK_BYTES) as aligned:
            os.write(descriptor, aligned)
    finally:
        os.close(descriptor)


_PROBES: dict[str, Callable[[Path], None]] = {
    "rename": _rename,
    "link": _link,
    "symlink": _symlink,
    "chmod": _chmod,
    "fsync": _fsync,
    "dirsync": _dirsync,
    "direct": _direct,
}


def refused_calls(scratch: Path) -> dict[str, str]:
    """Return the system's reason for each call that it refuses. ``scratch`` is left as it was."""
    refused = {}
    folder = Path(tempfile.mkdtemp(prefix="calls-", dir=scratch))
    try:
        for call, probe in _PROBES.items():
            (folder / call).write_bytes(b"probe")
            try:
                probe(folder / call)
            except OSError as error:
                refused[call] = error.strerror or str(error)
    finally:
        remove_tree(folder)
    return refused
