"""Turns system calls into the operations of a trace, by asking the kernel what each call did.

The observer looks at the files involved just before a call and again just after it, and records the
difference. The thread is stopped both times, so ``/proc`` shows its descriptors and offsets. Nothing
here has to imitate descriptor tables or path look-up.

On a FUSE mount, a write's bytes come from the thread's memory, and files are known by their names.
``fuse_limits`` says why.
"""

import mmap
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from durabench.engines.model.mappings import Mappings
from durabench.engines.model.queued_io import Rings, aio_changes
from durabench.engines.model.trace import (
    PERMISSION_BITS,
    Chmod,
    DirectoryChange,
    DirectoryEntry,
    Flush,
    Resize,
    Write,
)
from durabench.engines.model.trace_builder import Inode, TraceBuilder, inode, unmodelled
from durabench.system.syscalls.arguments import (
    CHANGING_OPEN,
    O_UNNAMED,
    cloned_range,
    open_flags,
    write_target,
)
from durabench.system.syscalls.stopped import StoppedCall, resolve_parent
from durabench.system.syscalls.table import ACTIONS, Family
from durabench.system.syscalls.written import bytes_to_write

_MS_SYNC, _RENAME_EXCHANGE = 0x4, 0x2
_FALLOCATE_PUNCH_HOLE, _FALLOCATE_COLLAPSE_RANGE = 0x2, 0x8
_FALLOCATE_ZERO_RANGE, _FALLOCATE_INSERT_RANGE = 0x10, 0x20
_FALLOCATE_KEEP_SIZE, _FALLOCATE_UNSHARE_RANGE, _FALLOCATE_WRITE_ZEROES = 0x1, 0x40, 0x80
_FALLOCATE_ZEROING = _FALLOCATE_PUNCH_HOLE | _FALLOCATE_ZERO_RANGE | _FALLOCATE_WRITE_ZEROES
#: The modes that can change nothing but the size.
_FALLOCATE_ALLOCATING = _FALLOCATE_KEEP_SIZE | _FALLOCATE_UNSHARE_RANGE


@dataclass(frozen=True)
class Watch:
    """What to do about a call once it has succeeded."""

    #: Adds the call's operations to the trace, given the call's result.
    record: Callable[[int], None]
    #: No other exclusive call may run meanwhile, so any change seen afterwards is due to this one.
    exclusive: bool = True


@dataclass(frozen=True)
class _TouchedFile:
    """A file or directory of the trace, as it was just before a call on it."""

    node: int
    #: For a call on a descriptor, this is a link in ``/proc``, which works even for a deleted file.
    path: str
    label: str
    status: os.stat_result


class _UnknownFileError(Exception):
    """A file lies under the root, but no recorded call made it. The argument is its label."""


class Observer:
    """Decides which calls matter, and adds their effects to a trace. Each family has a method."""

    def __init__(self, builder: TraceBuilder) -> None:
        self._builder = builder
        self.mappings, self.rings = Mappings(builder), Rings()
        self._device = os.stat(builder.root).st_dev
        #: The nodes that were opened with ``O_TMPFILE``, and have not been given a name yet.
        self._unnamed: set[int] = set()
        #: A call that changes names has been examined, and has not been seen to succeed.
        self._names_changing = False
        self._handlers: dict[Family, Callable[[StoppedCall], Watch | None]] = {
            "open": self._open,
            "write": self._write,
            "clone": self._clone,
            "map": self._map,
            "resize": self._resize,
            "chmod": self._chmod,
            "flush": self._flush,
            "syncfs": self._sync,
            "sync": self._sync,
        }
        #: These calls are not handled as the rest of their families are.
        self._handlers_by_name: dict[str, Callable[[StoppedCall], Watch | None]] = {
            "mprotect": self._protect,
            "pkey_mprotect": self._protect,
            "msync": self._msync,
            "io_submit": self._submit_aio,
            "io_uring_setup": lambda call: Watch(partial(self.rings.add, call), exclusive=False),
            "io_uring_enter": self.rings.check_submission,
        }

    def watch(self, call: StoppedCall) -> Watch | None:
        """Examine a call before it runs. Return ``None`` if it adds nothing to the trace.

        An exclusive call that has to wait for another is examined again when its turn comes.
        """
        of_family = self._handlers.get(call.syscall.family, self._directory_change)
        try:
            return self._handlers_by_name.get(call.name, of_family)(call)
        except _UnknownFileError as error:
            # A call that is still running may have made the file. This one then has to wait, and
            # the file will be known when it is examined again.
            reason = f"{error.args[0]!r} was made by no call that it knows"
            return Watch(lambda _: unmodelled(reason))

    def _file(self, call: StoppedCall, changing: bool = True) -> _TouchedFile | None:
        """Return the file that the call works on, or ``None`` if it is not part of the trace.

        If the call is ``changing`` a file outside the root, that file is marked as unflushed.
        """
        return self._file_at(call.first_path(), call.syscall.operands[0].path is None, changing)

    def _file_at(self, path: str, by_descriptor: bool, changing: bool) -> _TouchedFile | None:
        status = _status(path)
        if not status or not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return None
        builder = self._builder
        real = os.readlink(path) if by_descriptor else os.path.realpath(path)
        node = builder.node_of(real, status)
        real = real if status.st_nlink else real.removesuffix(" (deleted)")
        if node is not None and (builder.inside(real) or builder.has_name(node)):
            return _TouchedFile(node, path, builder.label(real), status)
        if builder.inside(real):
            raise _UnknownFileError(builder.label(real))
        if changing:
            builder.flushed_outside[inode(status)] = False
        return None

    def _open(self, call: StoppedCall) -> Watch | None:
        flags = open_flags(call)
        if not flags & CHANGING_OPEN:
            return None
        path = call.first_path()
        real, before = os.path.realpath(path), _status(path)
        if not self._builder.inside(real):
            if not before:
                self._changed_outside(os.path.dirname(real))
            # A path outside the root can still truncate a file inside it, through a hard link.
            if not (before and flags & os.O_TRUNC and self._file(call)):
                return None

        def record(descriptor: int) -> None:
            builder, opened = self._builder, call.descriptor_path(descriptor)
            status, label = os.stat(opened), builder.label(real)
            if flags & O_UNNAMED:
                self._unnamed.add(builder.new_node(opened, status))
            elif not before:
                name = os.fsencode(os.path.basename(real))
                entry = DirectoryEntry(
                    self._parent_node(real), name, builder.new_node(opened, status)
                )
                builder.add(DirectoryChange((entry,)), "create", "open", label)
            elif before.st_size and not status.st_size:
                builder.add(Resize(self._known_node(real, status), 0), "truncate", "resize", label)

        return Watch(record)

    def _write(self, call: StoppedCall) -> Watch | None:
        file = self._file(call)
        if not file:
            return None
        offset_bytes, synchronous = write_target(call, file.status.st_size)

        data = bytes_to_write(call) if self._builder.on_fuse else None

        def record(size_bytes: int) -> None:
            if size_bytes and self._builder.on_fuse:
                if data is None or len(data) < size_bytes:
                    unmodelled(f"it writes {file.label!r} from a pipe, on a FUSE mount")
                write = self._builder.store(
                    file.node, offset_bytes, [memoryview(data)[:size_bytes]]
                )
                self._builder.add(write, call.name, "write", file.label)
            elif size_bytes:
                self._add_write(call, file, offset_bytes, size_bytes)
            if size_bytes and synchronous:
                flush = Flush(file.node, len(self._builder.operations), "write")
                self._add_flush(flush, "synchronous write", file.label)

        return Watch(record)

    def _clone(self, call: StoppedCall) -> Watch | None:
        file = self._file(call)
        if not file:
            return None

        def record(_: int) -> None:
            offset_bytes, size_bytes = cloned_range(call)
            if size_bytes > 0:
                self._add_write(call, file, offset_bytes, size_bytes)

        return Watch(record)

    def _map(self, call: StoppedCall) -> Watch | None:
        _, _, protection, flags, *_ = call.arguments
        if flags & mmap.MAP_ANONYMOUS or not _status(call.first_path()):
            return None
        # A mapping of a file that is open for writing can be made writable later, by mprotect.
        # Any other mapping can neither change its file nor flush it.
        if not (protection & mmap.PROT_WRITE or call.position_and_flags()[1] & os.O_RDWR):
            return None
        if file := self._file(call):
            if self._builder.on_fuse:
                return Watch(lambda _: unmodelled(f"it maps {file.label!r} on a FUSE mount"))
            return Watch(partial(self.mappings.add, file.node, file.path, call.thread_id))
        self._unfollowed_outside(call.first_path(), "mmap")
        return None

    def _protect(self, call: StoppedCall) -> Watch | None:
        if not self.mappings.any_read_only:
            return None
        return Watch(lambda _: self.mappings.note_protection(call.thread_id), exclusive=False)

    def _msync(self, call: StoppedCall) -> Watch | None:
        address, length_bytes, flags, *_ = call.arguments
        if not flags & _MS_SYNC:
            return None
        flushes = self.mappings.begin_msync(call.thread_id, address, address + length_bytes)

        def record(_: int) -> None:
            for flush, label in flushes:
                self._add_flush(flush, call.name, label)

        return Watch(record, exclusive=False) if flushes else None

    def _submit_aio(self, call: StoppedCall) -> None:
        for path in aio_changes(call):
            if file := self._file_at(path, by_descriptor=True, changing=False):
                unmodelled(f"it writes or flushes {file.label!r} through Linux AIO")
            self._unfollowed_outside(path, "Linux AIO")

    def _unfollowed_outside(self, path: str, way: str) -> None:
        if status := _status(path):
            self._builder.unfollowed_outside[inode(status)] = way

    def _resize(self, call: StoppedCall) -> Watch | None:
        file = self._file(call)
        if not file:
            return None
        name = call.name
        _, mode, offset_bytes, length_bytes, *_ = call.arguments
        if name != "fallocate":
            mode = 0

        def record(_: int) -> None:
            if mode & (_FALLOCATE_COLLAPSE_RANGE | _FALLOCATE_INSERT_RANGE):
                unmodelled(f"it shifts a range of {file.label!r} with fallocate")
            if mode & ~(_FALLOCATE_ZEROING | _FALLOCATE_ALLOCATING):
                unmodelled(f"it calls fallocate on {file.label!r} with the unknown mode {mode:#x}")
            if mode & _FALLOCATE_ZEROING:
                hole = Write(file.node, offset_bytes, length_bytes, None)
                self._builder.add(hole, name, "write", file.label)
            size_bytes = os.stat(file.path).st_size
            if size_bytes != file.status.st_size:
                self._builder.add(Resize(file.node, size_bytes), name, "resize", file.label)

        return Watch(record)

    def _chmod(self, call: StoppedCall) -> Watch | None:
        file = self._file(call, changing=False)
        if not file:
            return None

        def record(_: int) -> None:
            mode = os.stat(file.path).st_mode & PERMISSION_BITS
            if mode != file.status.st_mode & PERMISSION_BITS:
                self._builder.add(Chmod(file.node, mode), "chmod", None, file.label)

        return Watch(record)

    def _flush(self, call: StoppedCall) -> Watch | None:
        builder, name = self._builder, call.name
        if file := self._file(call, changing=False):
            scope: Literal["all", "data"] = "all" if name == "fsync" else "data"
            flush = Flush(file.node, len(builder.operations), scope)
            # On FUSE the file was found by its name, which holds only while no rename is under way.
            exclusive = builder.on_fuse and self._names_changing
            return Watch(lambda _: self._add_flush(flush, name, file.label), exclusive)
        if not (status := _status(call.first_path())):
            return None
        return Watch(self._begin_flush_outside([inode(status)]), exclusive=False)

    def _sync(self, call: StoppedCall) -> Watch | None:
        if call.syscall.operands and not self._file(call, changing=False):
            status = _status(call.first_path())
            if not status or status.st_dev != self._device:
                return None
        flush = Flush(None, len(self._builder.operations))
        finish_outside = self._begin_flush_outside(list(self._builder.flushed_outside))

        def record(result: int) -> None:
            finish_outside(result)
            self._add_flush(flush, call.name, ".")

        return Watch(record, exclusive=False)

    def _begin_flush_outside(self, inodes: list[Inode]) -> Callable[[int], None]:
        """Note that a flush of inodes outside the root begins, and return what to call at its end.

        Their entries are removed now. A change during the flush puts an entry back as unflushed,
        and the end of the flush leaves such an entry alone.
        """
        flushed = self._builder.flushed_outside
        for key in inodes:
            flushed.pop(key, None)
        return lambda _: flushed.update({key: True for key in inodes if key not in flushed})

    def _directory_change(self, call: StoppedCall) -> Watch | None:
        """Watch a call that makes, moves or removes names, by comparing them before and after it."""
        builder, family = self._builder, call.syscall.family
        paths = [resolve_parent(call.path(operand)) for operand in call.syscall.operands]
        changed = paths[1:] if family == "link" else paths
        inside = [path for path in changed if builder.inside(os.path.dirname(path))]
        for path in set(changed) - set(inside):
            self._changed_outside(os.path.dirname(path))
        crosses_root = len({builder.inside(path) for path in paths}) > 1
        if not (inside or crosses_root):
            return None
        labels = [builder.label(path) for path in paths]
        # Look the parents up now, because the call may move a directory that a path leads through.
        parents = {path: _status(os.path.dirname(path)) for path in inside}
        moves = self._moves_by_name(call, paths) if builder.on_fuse else {}
        self._names_changing = True

        def record(_: int) -> None:
            self._names_changing = False
            builder.crosses_root |= crosses_root
            slots = {
                path: (
                    self._known_node(os.path.dirname(path), parent),
                    os.fsencode(os.path.basename(path)),
                )
                for path, parent in parents.items()
            }
            before = {path: builder.entries[d].get(name) for path, (d, name) in slots.items()}
            after = {
                path: moves[path]
                if path in moves
                else self._node_left_at(path, family, [*before.values()], labels[0])
                for path in inside
            }
            entries = [DirectoryEntry(*slots[p], after[p]) for p in slots if after[p] != before[p]]
            if entries:
                builder.add(DirectoryChange(tuple(entries)), family, ACTIONS[family], *labels)

        return Watch(record)

    def _moves_by_name(self, call: StoppedCall, paths: list[str]) -> dict[str, int | None]:
        """Return the nodes that a rename or link will leave at its paths, without using inode numbers."""
        family, node_named = call.syscall.family, self._builder.node_named
        if family not in ("rename", "link") or (node := node_named(paths[0])) is None:
            return {}
        source, path = paths
        if family == "link" or node_named(path) == node:
            return {source: node, path: node}
        exchanges = call.name == "renameat2" and call.arguments[4] & _RENAME_EXCHANGE
        if exchanges and node_named(path) is None:
            return {}
        return {source: node_named(path) if exchanges else None, path: node}

    def _node_left_at(
        self, path: str, family: Family, before: list[int | None], label: str
    ) -> int | None:
        """Return the node that a call has left at this path, or ``None`` if the name is gone.

        Inode numbers are reused, so a known number is trusted only if its node is still alive.
        Anything else is new, or came from outside the root, and becomes a new node.
        """
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            return None
        node = self._builder.by_inode.get(inode(status))
        if node is not None and family in ("rename", "link"):
            if family == "link" and status.st_nlink == 1 and node in self._unnamed:
                self._unnamed.remove(node)
                return node
            if node in before or self._builder.has_name(node):
                return node
        return self._builder.adopt(path, label)

    def _parent_node(self, path: str) -> int:
        parent = os.path.dirname(path)
        return self._known_node(parent, _status(parent))

    def _known_node(self, path: str, status: os.stat_result | None) -> int:
        node = self._builder.node_of(path, status) if status else None
        if node is None:
            unmodelled(f"{self._builder.label(path)!r} was made by no call that it knows")
        return node

    def _changed_outside(self, path: str) -> None:
        if status := _status(path):
            self._builder.flushed_outside[inode(status)] = False

    def _add_write(
        self, call: StoppedCall, file: _TouchedFile, offset_bytes: int, size_bytes: int
    ) -> None:
        write = self._builder.read_back(file.node, file.path, offset_bytes, size_bytes)
        name = "clone" if call.syscall.family == "clone" else call.name
        self._builder.add(write, name, "write", file.label)

    def _add_flush(self, flush: Flush, name: str, label: str) -> None:
        # Another thread may have acknowledged a save while this flush was still running, so the
        # output goes into the trace ahead of the flush.
        self._builder.add_output()
        self._builder.add(flush, name, "flush", label)


def _status(path: str) -> os.stat_result | None:
    """Return a file's status, or ``None`` if the stopped thread could not reach the file either."""
    try:
        return os.stat(path)
    except PermissionError:
        # If it is the thread's own folder in /proc that is forbidden, this listing raises. Otherwise
        # a thread that cannot be inspected would look like one that changes nothing.
        if path.startswith("/proc/"):
            os.listdir("/".join(path.split("/")[:3]) + "/fd")
        return None
    except OSError:
        return None
