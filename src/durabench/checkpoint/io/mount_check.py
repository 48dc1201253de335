"""Refuses a mount that cannot replace a file durably, before a checkpoint is written to it.

Mounts of object stores often lack rename or a flush. A save makes those calls last, so it would
learn of that only after it had uploaded everything. Here they are tried on an empty file first.
"""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from durabench.checkpoint.files import NOT_OFFERED, flush_directory, flush_file
from durabench.checkpoint.io import siblings
from durabench.checkpoint.runtime.libc import LIBC

#: Filesystems that have every call, by the number that statfs(2) gives them. They are not tried.
_COMPLETE = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0xF2F52010: "f2fs",
    0x2FC12FC1: "zfs",
    0x01021994: "tmpfs",
    0x794C7630: "overlay",
}
_STATFS_BYTES = 256
_REFUSALS = {*NOT_OFFERED, errno.EPERM, errno.EXDEV}


def check(directory: Path) -> None:
    """Raise ``OSError`` if the directory's mount lacks a call that a durable save needs."""
    if _filesystem_number(directory) not in _COMPLETE:
        _try_calls(directory, directory.stat().st_dev)


@lru_cache(maxsize=64)
def _try_calls(directory: Path, device: int) -> None:
    """Try each call. A success is remembered for as long as the directory is on that device."""
    first, lock = siblings.create(directory, 0o600)
    second = siblings.new_path(directory)
    try:
        with _needing("flush a file", directory):
            flush_file(lock)
        with _needing("rename a file", directory):
            os.replace(first, second)
        with _needing("flush a directory", directory):
            flush_directory(directory)
    finally:
        try:
            siblings.release(lock)
        finally:
            siblings.remove(first)
            siblings.remove(second)


@contextmanager
def _needing(action: str, directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
        raise OSError(
            error.errno,
            f"The mount of {directory} cannot {action} ({error.strerror}), which a durable save "
            "needs. Nothing was saved. Save to another filesystem, and copy the file from there",
        ) from error


def _filesystem_number(directory: Path) -> int | None:
    facts = ctypes.create_string_buffer(_STATFS_BYTES)
    if sys.platform != "linux" or LIBC.statfs(os.fsencode(directory), facts) != 0:
        return None
    return int(struct.unpack_from("L", facts)[0])
