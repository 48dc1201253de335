"""Builds a trace during a run: gives each inode a node, and stores the bytes of each write."""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NoReturn

import xxhash

from durabench.engines.model.trace import (
    DIRECTORY_NAME,
    PERMISSION_BITS,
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
from durabench.records.schema import Action, SourceLine
from durabench.records.sizes import MIB
from durabench.system.linux.fuse_limits import on_fuse

_MOST_OPERATIONS = 500_000
#: A device number and an inode number, which together identify a file while it exists.
Inode = tuple[int, int]


def unmodelled(reason: str) -> NoReturn:
    """Give up on a run that the model cannot describe, so that it is untested and never passes."""
    raise UntestableError(
        f"The model cannot follow this run: {reason}.",
        "Test it with the block engine (power cuts, as root) or the live engine (kills).",
    )


def inode(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def printable(text: bytes) -> str:
    """Decode a file name or output for a result file, escaping any bytes that are not UTF-8."""
    return text.decode(errors="backslashreplace")


class TraceBuilder:
    """A trace that is still being recorded, with the state of the directory so far."""

    def __init__(self, root: str, data: BinaryIO) -> None:
        """Record what lies under ``root``, a resolved path. Written bytes will go to ``data``."""
        self.root = root
        #: There, the run's open files must not be read, and inode numbers may change.
        self.on_fuse = on_fuse(Path(root))
        self.nodes: list[Node] = []
        self.operations: list[Operation] = []
        #: The latest node to have each inode. Inode numbers are reused, so it may be a deleted file.
        self.by_inode: dict[Inode, int] = {}
        #: Whether an inode outside the root has been flushed since it last changed.
        self.flushed_outside: dict[Inode, bool] = {}
        #: The inodes outside the root that were written in a way that is not followed there, and how.
        self.unfollowed_outside: dict[Inode, str] = {}
        self.crosses_root = False
        #: The line of the user's code that made the call which is being recorded.
        self.source: SourceLine | None = None
        #: Output that has been read from the terminal, and not yet added as an operation.
        self.output = bytearray()
        #: For each directory, the node that each of its names leads to now.
        self.entries: dict[int, dict[bytes, int]] = {}
        self.data = data
        #: For the hash of each write so far, the offset of its bytes in the data file.
        self._sources: dict[bytes, int] = {}
        self._buffer = memoryview(bytearray(MIB))
        self.adopt(root, ".")
        self.start = len(self.operations)

    def trace(self) -> CallTrace:
        """Finish the data file, and return the whole trace."""
        self.add_output()
        self.data.truncate()
        self.data.flush()
        return CallTrace(tuple(self.nodes), tuple(self.operations), self.start, self.crosses_root)

    def inside(self, path: str) -> bool:
        """Return whether a resolved path is the root or lies under it."""
        return path == self.root or path.startswith(self.root + "/")

    def label(self, path: str) -> str:
        """Return a path as people will read it, with nothing of this machine's folders in it."""
        if self.inside(path):
            path = os.path.relpath(path, os.path.join(self.root, DIRECTORY_NAME))
        else:
            path = os.path.basename(path)
        return printable(os.fsencode(path))

    def node_of(self, path: str, status: os.stat_result) -> int | None:
        """Return the node of the file with this resolved path and this status, if it has one."""
        if self.on_fuse and (node := self.node_named(path)) is not None:
            # If the file is deleted while it is open, this number is all that leads to it.
            self.by_inode[inode(status)] = node
        return self.by_inode.get(inode(status))

    def node_named(self, path: str) -> int | None:
        """Return the node to which a resolved path leads, by the names in the trace."""
        if not self.inside(path):
            return None
        node: int | None = ROOT
        for name in Path(path).relative_to(self.root).parts:
            node = None if node is None else self.entries.get(node, {}).get(os.fsencode(name))
        return node

    def has_name(self, node: int) -> bool:
        """Return whether any path under the root leads to the node now."""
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
        source: SourceLine | None = None,
    ) -> None:
        """Append an operation. Its time and its source line are the present ones, unless given."""
        if len(self.operations) >= _MOST_OPERATIONS:
            unmodelled(f"it makes more than {_MOST_OPERATIONS:,} changes")
        for entry in change.entries if isinstance(change, DirectoryChange) else ():
            if entry.node is None:
                del self.entries[entry.directory][entry.name]
            else:
                self.entries[entry.directory][entry.name] = entry.node
        when_ns = time.time_ns() if time_ns is None else time_ns
        source = (source or self.source) if call else None
        self.operations.append(Operation(change, when_ns, call, action, paths, source))

    def add_output(self) -> None:
        """Append the waiting output, with one operation for each line."""
        for line in bytes(self.output).splitlines(keepends=True):
            self.add(Print(line))
        self.output.clear()

    def new_node(self, path: str, status: os.stat_result) -> int:
        """Add an empty node for the file, directory or symlink at ``path``, and return its number."""
        node = len(self.nodes)
        mode, time_ns = status.st_mode & PERMISSION_BITS, max(status.st_mtime_ns, 0)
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
        """Add a node for a file or tree whose making was not recorded, with operations that fill it.

        This serves for the starting state, and for whatever is moved in from outside the root. The
        operations count as unflushed, unless the program was seen to flush the file beforehand.
        ``first_node`` is the first node of the tree being adopted.
        """
        first_node = len(self.nodes) if first_node is None else first_node
        status = os.lstat(path)
        # An inode that appears twice within one tree is a hard link.
        if status.st_nlink > 1 and self.by_inode.get(inode(status), -1) >= first_node:
            return self.by_inode[inode(status)]
        node = self.new_node(path, status)
        began_at, time_ns = len(self.operations), self.nodes[node].time_ns
        if stat.S_ISREG(status.st_mode) and status.st_size:
            if way := self.unfollowed_outside.get(inode(status)):
                unmodelled(f"it wrote {label!r} through {way} outside the directory")
            write = self.read_back(node, path, 0, status.st_size)
            self.add(write, "write", "write", label, time_ns=time_ns)
        for name in sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else ():
            child_label = f"{label}/{printable(os.fsencode(name))}"
            child = self.adopt(os.path.join(path, name), child_label, first_node)
            creation = DirectoryChange((DirectoryEntry(node, os.fsencode(name), child),))
            self.add(creation, "create", "open", child_label, time_ns=time_ns)
        if self.flushed_outside.pop(inode(status), False) and len(self.operations) > began_at:
            self.add(Flush(node, len(self.operations)), "fsync", "flush", label)
        return node

    def read_back(self, node: int, path: str, offset_bytes: int, size_bytes: int) -> Write:
        """Copy a range that has just been written into the data file, and return the write.

        Reading the file back works for every kind of write, even a copy that the kernel makes
        without passing the bytes through the program's memory.
        """
        return self.store(node, offset_bytes, self._parts(path, offset_bytes, size_bytes))

    def _parts(self, path: str, offset_bytes: int, size_bytes: int) -> Iterator[memoryview]:
        with open(path, "rb", buffering=0) as file:
            if offset_bytes:
                file.seek(offset_bytes)
            left_bytes = size_bytes
            while left_bytes:
                part = self._buffer[: file.readinto(self._buffer[:left_bytes])]
                if not part:
                    unmodelled("a file is shorter than the calls on it explain")
                yield part
                left_bytes -= len(part)

    def store(self, node: int, offset_bytes: int, parts: Iterable[memoryview]) -> Write:
        """Copy the bytes of one write into the data file, and return the write."""
        source_bytes, digest, size_bytes = self.data.tell(), xxhash.xxh3_128(), 0
        for part in parts:
            digest.update(part)
            size_bytes += self.data.write(part)
        # Equal bytes are stored only once. That saves space, and gives files with equal writes equal
        # extents, so that states can be compared without reading them.
        earlier_bytes = self._sources.setdefault(digest.digest(), source_bytes)
        if earlier_bytes != source_bytes:
            self.data.seek(source_bytes)
        return Write(node, offset_bytes, size_bytes, earlier_bytes)
