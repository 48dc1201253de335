"""Writes a tree of files out, and compares one with what is really there."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from durabench.engines.model.contents import FileContents
from durabench.engines.model.states import Item
from durabench.engines.model.trace import DIRECTORY_NAME
from durabench.engines.model.trace_builder import printable
from durabench.records.sizes import MIB

_CHUNK_BYTES = MIB
_IS_KIND = {"file": stat.S_ISREG, "directory": stat.S_ISDIR, "symlink": stat.S_ISLNK}


def build(items: list[Item], data: BinaryIO, root: Path) -> None:
    """Makes ``root``, which must not exist, with the directory under test inside it.

    Every name is made anew inside a directory made here, so no link is ever followed.
    """
    first: dict[int, bytes] = {}
    for item in items:
        path = _path(root, item)
        if item.number in first:
            os.link(first[item.number], path, follow_symlinks=False)
        elif item.node.kind == "directory":
            os.mkdir(path)
        elif item.node.kind == "symlink":
            os.symlink(_target(root, item), path)
        else:
            _write(item, data, path)
        first.setdefault(item.number, path)
    # A subject may remove its directory, but a loader is owed a place to look.
    if not os.path.lexists(root / DIRECTORY_NAME):
        (root / DIRECTORY_NAME).mkdir()
    # Children first: a directory's mode may shut us out, and loaders may go by the times.
    for item in reversed(items[1:]):
        path = _path(root, item)
        os.utime(path, ns=(item.time_ns, item.time_ns), follow_symlinks=False)
        if item.node.kind != "symlink" and os.lstat(path).st_mode & 0o777 != item.mode:
            os.chmod(path, item.mode)


def difference(items: list[Item], data: BinaryIO, root: Path) -> str | None:
    """The first way in which ``root`` is not this tree, in words."""
    paths = {item.path for item in items}
    for item in items:
        path = _path(root, item)
        if not os.path.lexists(path):
            return f"{label(item.path)!r} is gone"
        status = os.lstat(path)
        if not _IS_KIND[item.node.kind](status.st_mode) or status.st_mode & 0o777 != item.mode:
            return f"{label(item.path)!r} has another type or mode"
        if item.node.kind == "directory":
            for name in sorted(os.listdir(path)):
                if (*item.path, name) not in paths:
                    return f"{label((*item.path, name))!r} is there too"
        elif item.node.kind == "symlink":
            if os.readlink(path) != _target(root, item):
                return f"{label(item.path)!r} leads elsewhere"
        elif status.st_size != item.size_bytes or not _holds(item, data, path):
            return f"{label(item.path)!r} holds other bytes"
    return None


def label(path: tuple[bytes, ...]) -> str:
    """Relative to the directory under test."""
    return os.path.relpath(printable(b"/" + b"/".join(path)), "/" + DIRECTORY_NAME)


def _path(root: Path, item: Item) -> bytes:
    return os.path.join(os.fsencode(root), *item.path)


def _target(root: Path, item: Item) -> bytes:
    return (os.fsencode(root) if item.node.rooted else b"") + item.node.target


def _chunks(data: BinaryIO, start: int, end: int, source: int) -> Iterator[bytes]:
    for offset in range(start, end, _CHUNK_BYTES):
        yield os.pread(data.fileno(), min(_CHUNK_BYTES, end - offset), source + offset - start)


def _write(item: Item, data: BinaryIO, path: bytes) -> None:
    with open(path, "xb") as file:
        for extent in item.extents:
            file.seek(extent[0])
            file.writelines(_chunks(data, *extent))
        if file.tell() != item.size_bytes:
            file.truncate(item.size_bytes)


def _holds(item: Item, data: BinaryIO, path: bytes) -> bool:
    contents = FileContents()
    contents.extents = list(item.extents)
    with open(path, "rb") as file:
        for offset in range(0, item.size_bytes, _CHUNK_BYTES):
            expected = bytearray(min(_CHUNK_BYTES, item.size_bytes - offset))
            for start, end, source in contents.between(offset, offset + len(expected)):
                expected[start - offset : end - offset] = os.pread(
                    data.fileno(), end - start, source
                )
            if file.read(len(expected)) != expected:
                return False
    return True
