"""Writes a modelled crash state to disk, and compares one with a real directory.

The loader needs real files, so each state is built before it is judged. The comparison is the model's
self-check: the whole trace, with nothing lost, must give exactly what the run left.
"""

import os
import stat
from pathlib import Path
from typing import BinaryIO

from durabench.engines.extents import Extent, ExtentMap
from durabench.engines.model.contents import read_range
from durabench.engines.model.states import TreeEntry
from durabench.engines.model.trace import DIRECTORY_NAME, PERMISSION_BITS
from durabench.engines.model.trace_builder import printable
from durabench.records.sizes import KIB, MIB
from durabench.system.linux.fuse_limits import is_deleted_name, on_fuse, unless_refused

_CHUNK_BYTES, _BUFFER_BYTES = MIB, 64 * KIB
#: A FUSE mount may take neither a seek nor a truncation, so a hole up to this size is written there.
_MOST_FILLED_BYTES = 256 * MIB
_IS_KIND = {"file": stat.S_ISREG, "directory": stat.S_ISDIR, "symlink": stat.S_ISLNK}


def build(items: list[TreeEntry], data: BinaryIO, root: Path) -> None:
    """Write the items to disk at ``root``, which must not exist. ``data`` holds their bytes.

    Every path is created inside a directory that this function made, so no symlink is followed.
    """
    first_paths: dict[int, bytes] = {}
    filled_bytes = _MOST_FILLED_BYTES if on_fuse(root.parent) else 0
    for item in items:
        path = _path(root, item)
        if item.number in first_paths:
            os.link(first_paths[item.number], path, follow_symlinks=False)
        elif item.node.kind == "directory":
            os.mkdir(path)
        elif item.node.kind == "symlink":
            os.symlink(_target(root, item), path)
        else:
            _write(item, data, path, filled_bytes)
        first_paths.setdefault(item.number, path)
    # The subject may have removed its directory, but the loader still needs one to look in.
    if not os.path.lexists(root / DIRECTORY_NAME):
        (root / DIRECTORY_NAME).mkdir()
    # Times are set because some loaders resume from the newest file. Children come first, because a
    # directory's mode may forbid entering it.
    for item in reversed(items[1:]):
        path = _path(root, item)
        with unless_refused():
            os.utime(path, ns=(item.time_ns, item.time_ns), follow_symlinks=False)
        if item.node.kind != "symlink" and os.lstat(path).st_mode & PERMISSION_BITS != item.mode:
            with unless_refused():
                os.chmod(path, item.mode)


def difference(items: list[TreeEntry], data: BinaryIO, root: Path) -> str | None:
    """Describe the first difference between the items and ``root``, or return ``None``."""
    paths = {item.path for item in items}
    for item in items:
        path = _path(root, item)
        if not os.path.lexists(path):
            return f"{label(item.path)!r} is gone"
        status = os.lstat(path)
        if (
            not _IS_KIND[item.node.kind](status.st_mode)
            or status.st_mode & PERMISSION_BITS != item.mode
        ):
            return f"{label(item.path)!r} has another type or mode"
        if item.node.kind == "directory":
            for name in sorted(os.listdir(path)):
                if (*item.path, name) not in paths and not is_deleted_name(os.fsdecode(name)):
                    return f"{label((*item.path, name))!r} is there too"
        elif item.node.kind == "symlink":
            if os.readlink(path) != _target(root, item):
                return f"{label(item.path)!r} leads elsewhere"
        elif status.st_size != item.size_bytes or not _holds(item, data, path):
            return f"{label(item.path)!r} holds other bytes"
    return None


def label(path: tuple[bytes, ...]) -> str:
    """Return an item's path as printable text, relative to the directory under test."""
    return os.path.relpath(printable(b"/" + b"/".join(path)), "/" + DIRECTORY_NAME)


def _path(root: Path, item: TreeEntry) -> bytes:
    return os.path.join(os.fsencode(root), *item.path)


def _target(root: Path, item: TreeEntry) -> bytes:
    return (os.fsencode(root) if item.node.rooted else b"") + item.node.target


def _read(data: BinaryIO, extent: Extent) -> bytes:
    return os.pread(data.fileno(), extent.end - extent.start, extent.log_offset)


def _write(item: TreeEntry, data: BinaryIO, path: bytes, filled_bytes: int) -> None:
    """Write one file. A hole of up to ``filled_bytes`` is written as zeros."""
    with open(path, "xb", buffering=_BUFFER_BYTES) as file:
        position_bytes = 0
        for extent in item.extents:
            # A seek empties the buffer, and a file may consist of thousands of small extents.
            if extent.start - position_bytes > filled_bytes:
                file.seek(extent.start)
            else:
                file.write(bytes(extent.start - position_bytes))
            position_bytes = extent.end
            for start in range(extent.start, extent.end, _CHUNK_BYTES):
                file.write(_read(data, extent.part(start, min(start + _CHUNK_BYTES, extent.end))))
        if item.size_bytes - position_bytes > filled_bytes:
            file.truncate(item.size_bytes)
        else:
            file.write(bytes(item.size_bytes - position_bytes))


def _holds(item: TreeEntry, data: BinaryIO, path: bytes) -> bool:
    """Return whether the real file at ``path`` has the item's bytes."""
    extents = ExtentMap(item.extents)
    with open(path, "rb") as file:
        for offset in range(0, item.size_bytes, _CHUNK_BYTES):
            end = min(offset + _CHUNK_BYTES, item.size_bytes)
            expected = read_range(extents, data, offset, end)
            if file.read(len(expected)) != expected:
                return False
    return True
