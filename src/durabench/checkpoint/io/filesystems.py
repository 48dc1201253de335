"""Tells which filesystem a file is on, without trying anything on it.

A *local* filesystem is one of the common ones that are known to have every call. The library treats
any other as a network mount, which is safe on a local disk too.
"""

import ctypes
import os
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from durabench.checkpoint.runtime.libc import LIBC

#: Filesystems go by the numbers that statfs(2) gives them.
TMPFS = 0x01021994
_LOCAL = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0xF2F52010: "f2fs",
    0x2FC12FC1: "zfs",
    TMPFS: "tmpfs",
    0x794C7630: "overlay",
}
#: These may have an object store behind them, which takes a file only from front to back. Asking
#: would not help: rclone stalls before it refuses a seek, and gcsfuse accepts one but then stages
#: the whole file. Sandboxes pass FUSE mounts on through 9p.
IN_ORDER = {0x65735546: "fuse", 0x01021997: "9p"}
_STATFS_BYTES = 256


class MountEntry(NamedTuple):
    """What the kernel's table of mounts says about one of them."""

    #: Its type, such as ``nfs4`` or ``fuse.rclone``.
    kind: str = ""
    options: tuple[str, ...] = ()


def is_local(file: Path | int) -> bool:
    return number_of(file) in _LOCAL


def number_of(file: Path | int) -> int | None:
    """Return the number of the filesystem that holds this path or descriptor, if Linux gives one."""
    if sys.platform != "linux":
        return None
    facts = ctypes.create_string_buffer(_STATFS_BYTES)
    ask, about = (LIBC.fstatfs, file) if isinstance(file, int) else (LIBC.statfs, bytes(file))
    return int(struct.unpack_from("L", facts)[0]) if ask(about, facts) == 0 else None


def mount_entry(device: int, table: Path = Path("/proc/self/mountinfo")) -> MountEntry:
    """Return the entry of the mount with this ``st_dev``. It is blank if there is none."""
    try:
        lines = table.read_text(errors="replace").split("\n")
    except (FileNotFoundError, PermissionError):
        return MountEntry()
    for line in filter(None, lines):
        place, _, filesystem = line.partition(" - ")
        if place.split(" ")[2] == f"{os.major(device)}:{os.minor(device)}":
            kind, *_, options = filesystem.split(" ")
            return MountEntry(kind, tuple(options.split(",")))
    return MountEntry()
