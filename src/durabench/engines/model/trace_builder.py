"""A trace while it grows: which inode is which node, and the bytes that were written."""

import os
import stat
import time
from typing import BinaryIO, NoReturn

import xxhash

from durabench.engines.model.trace import (
    DIRECTORY_NAME,
    ROOT,
    CallTrace,
    Change,
    DirectoryChange,
    DirectoryEntry,
    Flush,
    Node,
    Operation,
    Print,
    Write,
)
from durabench.records.errors import UntestableError
from durabench.records.schema import Action
from durabench.records.sizes import MIB

_MOST_STEPS = 500_000
Inode = tuple[int, int]


def unmodelled(reason: str) -> NoReturn:
    raise UntestableError(
        f"The model cannot follow this run: {reason}.",
        "Test it with the block engine (power cuts, as root) or the live engine (kills).",
    )


def inode(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def printable(text: bytes) -> str:
    """A result file is UTF-8, and a name need not be."""
    return text.decode(errors="backslashreplace")


class TraceBuilder:
    def __init__(self, root: str, data: BinaryIO) -> None:
        """Starts from what lies under ``root``, a resolved path. Written bytes go to ``data``."""
        self.root = root
        self.nodes: list[Node] = []
        self.steps: list[Operation] = []
        #: The last node to have each inode number. Numbers are reused, so it may be long dead.
        self.by_inode: dict[Inode, int] = {}
        #: Whether an inode outside the root has been flushed since it last changed.
        self.flushed_outside: dict[Inode, bool] = {}
        #: Output that has been read, and is not yet a step.
        self.output = bytearray()
        self.entries: dict[int, dict[bytes, int]] = {}
        self._data = data
        self._sources: dict[bytes, int] = {}
        self._buffer = memoryview(bytearray(MIB))
        self.adopt(root, ".")
        self.start = len(self.steps)

    def trace(self) -> CallTrace:
        self.add_output()
        self._data.truncate()
        self._data.flush()
        return CallTrace(tuple(self.nodes), tuple(self.steps), self.start)

    def inside(self, path: str) -> bool:
        return path == self.root or path.startswith(self.root + "/")

    def label(self, path: str) -> str:
        if self.inside(path):
            path = os.path.relpath(path, os.path.join(self.root, DIRECTORY_NAME))
        else:
            path = os.path.basename(path)
        return printable(os.fsencode(path))

    def has_name(self, node: int) -> bool:
        directories = [ROOT]
        for directory in directories:
            children = self.entries[directory].values()
            if node in children:
                return True
            directories += [child for child in children if child in self.entries]
        return False

    def add(
        self,
        change: Change,
        call: str = "",
        action: Action | None = None,
        *paths: str,
        time_ns: int | None = None,
    ) -> None:
        if len(self.steps) >= _MOST_STEPS:
            unmodelled(f"it makes more than {_MOST_STEPS:,} changes")
        for entry in change.entries if isinstance(change, DirectoryChange) else ():
            if entry.node is None:
                del self.entries[entry.directory][entry.name]
            else:
                self.entries[entry.directory][entry.name] = entry.node
        when_ns = time.time_ns() if time_ns is None else time_ns
        self.steps.append(Operation(change, when_ns, call, action, paths))

    def add_output(self) -> None:
        for line in bytes(self.output).splitlines(keepends=True):
            self.add(Print(line))
        self.output.clear()

    def new_node(self, path: str, status: os.stat_result) -> int:
        node, mode, time_ns = len(self.nodes), status.st_mode & 0o777, max(status.st_mtime_ns, 0)
        if stat.S_ISREG(status.st_mode):
            self.nodes.append(Node("file", mode, time_ns))
        elif stat.S_ISDIR(status.st_mode):
            self.nodes.append(Node("directory", mode, time_ns))
            self.entries[node] = {}
        elif stat.S_ISLNK(status.st_mode):
            target = os.readlink(path)
            rooted = self.inside(target)
            stored = os.fsencode(target.removeprefix(self.root) if rooted else target)
            self.nodes.append(Node("symlink", mode, time_ns, stored, rooted))
        else:
            unmodelled(f"{self.label(path)!r} is a pipe, a socket or a device")
        self.by_inode[inode(status)] = node
        return node

    def adopt(self, path: str, label: str, first_node: int | None = None) -> int:
        """A node for something made out of our sight, with steps that fill it.

        They stay unflushed unless it was seen to be flushed where it came from.
        """
        first_node = len(self.nodes) if first_node is None else first_node
        status = os.lstat(path)
        if self.by_inode.get(inode(status), -1) >= first_node:
            return self.by_inode[inode(status)]
        node = self.new_node(path, status)
        began_at, time_ns = len(self.steps), self.nodes[node].time_ns
        if stat.S_ISREG(status.st_mode) and status.st_size:
            write = self.read_back(node, path, 0, status.st_size)
            self.add(write, "write", "write", label, time_ns=time_ns)
        for name in sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else ():
            child_label = f"{label}/{printable(os.fsencode(name))}"
            child = self.adopt(os.path.join(path, name), child_label, first_node)
            naming = DirectoryChange((DirectoryEntry(node, os.fsencode(name), child),))
            self.add(naming, "create", "open", child_label, time_ns=time_ns)
        if self.flushed_outside.pop(inode(status), False) and len(self.steps) > began_at:
            self.add(Flush(node, len(self.steps)), "fsync", "flush", label)
        return node

    def read_back(self, node: int, path: str, offset_bytes: int, size_bytes: int) -> Write:
        """Takes a write's bytes from the file itself, which serves every kind of write alike."""
        source_bytes, digest = self._data.tell(), xxhash.xxh3_128()
        with open(path, "rb", buffering=0) as file:
            file.seek(offset_bytes)
            left_bytes = size_bytes
            while left_bytes:
                part = self._buffer[: file.readinto(self._buffer[:left_bytes])]
                if not part:
                    unmodelled("a file is shorter than the calls on it explain")
                digest.update(part)
                self._data.write(part)
                left_bytes -= len(part)
        # Equal bytes are stored once, which also lets equal states be told apart from others unread.
        earlier_bytes = self._sources.setdefault(digest.digest(), source_bytes)
        if earlier_bytes != source_bytes:
            self._data.seek(source_bytes)
        return Write(node, offset_bytes, size_bytes, earlier_bytes)
