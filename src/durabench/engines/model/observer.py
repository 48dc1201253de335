"""Turns system calls into steps, by asking the kernel what each one did.

Nothing here imitates descriptor tables, offsets or path look-up: the thread is stopped, so ``/proc``
has the answers.
"""

import mmap
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from durabench.engines.model.trace import (
    Chmod,
    DirectoryChange,
    DirectoryEntry,
    Flush,
    Resize,
    Write,
)
from durabench.engines.model.trace_builder import Inode, TraceBuilder, inode, unmodelled
from durabench.records.schema import Action
from durabench.system.syscalls.ptrace import TracedCall
from durabench.system.syscalls.table import CHANGING_OPEN, FICLONE, O_UNNAMED, Operand

_RWF_SYNCS, _RWF_APPEND, _RWF_NOAPPEND = 0x2 | 0x4, 0x10, 0x20
_FALLOCATE_ZEROES, _FALLOCATE_SHIFTS = 0x2 | 0x10, 0x8 | 0x20
_NO_OFFSET = 2**64 - 1
_NAMING_ACTIONS: dict[str, Action] = {
    "rename": "rename",
    "link": "link",
    "symlink": "link",
    "mknod": "open",
    "mkdir": "mkdir",
    "delete": "delete",
}


@dataclass(frozen=True)
class Watch:
    """A call to be recorded once it has succeeded."""

    #: Takes the call's result.
    record: Callable[[int], None]
    #: No other exclusive call may run meanwhile, so that what we then see is this one's doing.
    exclusive: bool = True


@dataclass(frozen=True)
class _File:
    node: int
    #: Leads to it even after it has lost its name.
    path: str
    label: str
    status: os.stat_result


class _UnknownFileError(Exception):
    pass


class Observer:
    def __init__(self, ledger: TraceBuilder) -> None:
        self._ledger = ledger
        self._device = os.stat(ledger.root).st_dev
        self._unnamed: set[int] = set()
        self._handlers: dict[str, Callable[[TracedCall], Watch | None]] = {
            "open": self._open,
            "write": self._write,
            "clone": self._clone,
            "map": self._map,
            "resize": self._resize,
            "chmod": self._chmod,
            "flush": self._flush,
            "sync": self._sync,
        }

    def watch(self, call: TracedCall) -> Watch | None:
        """Looks at a call before it runs. One that had to wait its turn is looked at again."""
        try:
            return self._handlers.get(call.syscall.family, self._naming)(call)
        except _UnknownFileError as error:
            # It may be the work of a call that is still running, and known by the second look.
            reason = f"{error.args[0]!r} was made by no call that it knows"
            return Watch(lambda _: unmodelled(reason))

    def _file(self, call: TracedCall, changing: bool = True) -> _File | None:
        """The call's first operand, if it is ours."""
        path = call.path(call.syscall.operands[0])
        status = _status(path)
        if not status or not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return None
        ledger = self._ledger
        real = os.readlink(path) if call.syscall.operands[0][1] is None else os.path.realpath(path)
        real = real if status.st_nlink else real.removesuffix(" (deleted)")
        node = ledger.by_inode.get(inode(status))
        if node is not None and (ledger.inside(real) or ledger.has_name(node)):
            return _File(node, path, ledger.label(real), status)
        if ledger.inside(real):
            raise _UnknownFileError(ledger.label(real))
        if changing:
            ledger.flushed_outside[inode(status)] = False
        return None

    def _open(self, call: TracedCall) -> Watch | None:
        flags = _open_flags(call)
        if not flags & CHANGING_OPEN:
            return None
        path = call.path(call.syscall.operands[0])
        real, before = os.path.realpath(path), _status(path)
        if not self._ledger.inside(real):
            if not before:
                self._changed_outside(os.path.dirname(real))
            if not (before and flags & os.O_TRUNC and self._file(call)):
                return None

        def record(descriptor: int) -> None:
            ledger, opened = self._ledger, call.descriptor_path(descriptor)
            status, label = os.stat(opened), ledger.label(real)
            if flags & O_UNNAMED:
                self._unnamed.add(ledger.new_node(opened, status))
            elif not before:
                name = os.fsencode(os.path.basename(real))
                entry = DirectoryEntry(self._parent(real), name, ledger.new_node(opened, status))
                ledger.add(DirectoryChange((entry,)), "create", "open", label)
            elif before.st_size and not status.st_size:
                ledger.add(Resize(self._known(real, status), 0), "truncate", "resize", label)

        return Watch(record)

    def _write(self, call: TracedCall) -> Watch | None:
        file = self._file(call)
        if not file:
            return None
        offset_bytes, synchronous = _write_terms(call, file.status.st_size)

        def record(size_bytes: int) -> None:
            if size_bytes:
                self._add_write(call, file, offset_bytes, size_bytes)
            if size_bytes and synchronous:
                flush = Flush(file.node, len(self._ledger.steps), "write")
                self._add_flush(flush, "synchronous write", file.label)

        return Watch(record)

    def _clone(self, call: TracedCall) -> Watch | None:
        file = self._file(call)
        if not file:
            return None

        def record(_: int) -> None:
            if call.arguments[1] & 0xFFFFFFFF == FICLONE:
                source, start_bytes, size_bytes, offset_bytes = call.arguments[2], 0, 0, 0
            else:
                fields = (call.word(call.arguments[2] + 8 * index) for index in range(4))
                source, start_bytes, size_bytes, offset_bytes = fields
            size_bytes = size_bytes or os.stat(call.descriptor_path(source)).st_size - start_bytes
            if size_bytes > 0:
                self._add_write(call, file, offset_bytes, size_bytes)

        return Watch(record)

    def _map(self, call: TracedCall) -> Watch | None:
        _, _, protection, flags, *_ = call.arguments
        writable = bool(protection & mmap.PROT_WRITE)
        file = None if flags & mmap.MAP_ANONYMOUS else self._file(call, changing=writable)
        # A mapping of a file that is open for writing can be made writable later, by mprotect.
        if not file or not (writable or call.position_and_flags()[1] & os.O_RDWR):
            return None
        # The file may be gone by the end, and then no comparison would show what was missed.
        return Watch(lambda _: unmodelled(f"it can write to {file.label!r} through mmap"))

    def _resize(self, call: TracedCall) -> Watch | None:
        file = self._file(call)
        if not file:
            return None
        name = call.syscall.name
        _, mode, offset_bytes, length_bytes, *_ = call.arguments if name == "fallocate" else [0] * 4

        def record(_: int) -> None:
            if mode & _FALLOCATE_SHIFTS:
                unmodelled(f"it shifts a range of {file.label!r} with fallocate")
            if mode & _FALLOCATE_ZEROES:
                hole = Write(file.node, offset_bytes, length_bytes, None)
                self._ledger.add(hole, name, "write", file.label)
            size_bytes = os.stat(file.path).st_size
            if size_bytes != file.status.st_size:
                self._ledger.add(Resize(file.node, size_bytes), name, "resize", file.label)

        return Watch(record)

    def _chmod(self, call: TracedCall) -> Watch | None:
        file = self._file(call, changing=False)
        if not file:
            return None

        def record(_: int) -> None:
            mode = os.stat(file.path).st_mode & 0o777
            if mode != file.status.st_mode & 0o777:
                self._ledger.add(Chmod(file.node, mode), "chmod", None, file.label)

        return Watch(record)

    def _flush(self, call: TracedCall) -> Watch | None:
        ledger, name = self._ledger, call.syscall.name
        if file := self._file(call, changing=False):
            scope: Literal["all", "data"] = "all" if name == "fsync" else "data"
            flush = Flush(file.node, len(ledger.steps), scope)
            return Watch(lambda _: self._add_flush(flush, name, file.label), exclusive=False)
        if not (status := _status(call.path(call.syscall.operands[0]))):
            return None
        return Watch(self._flushing_outside([inode(status)]), exclusive=False)

    def _sync(self, call: TracedCall) -> Watch | None:
        if call.syscall.operands and not self._file(call, changing=False):
            status = _status(call.path(call.syscall.operands[0]))
            if not status or status.st_dev != self._device:
                return None
        flush = Flush(None, len(self._ledger.steps))
        mark = self._flushing_outside(list(self._ledger.flushed_outside))

        def record(result: int) -> None:
            mark(result)
            self._add_flush(flush, call.syscall.name, ".")

        return Watch(record, exclusive=False)

    def _flushing_outside(self, inodes: list[Inode]) -> Callable[[int], None]:
        """A change made while the flush runs leaves its mark, and so is not counted as flushed."""
        flushed = self._ledger.flushed_outside
        for key in inodes:
            flushed.pop(key, None)
        return lambda _: flushed.update({key: True for key in inodes if key not in flushed})

    def _naming(self, call: TracedCall) -> Watch | None:
        ledger, family = self._ledger, call.syscall.family
        paths = [_last_unresolved(call, operand) for operand in call.syscall.operands]
        changed = paths[1:] if family == "link" else paths
        ours = [path for path in changed if ledger.inside(os.path.dirname(path))]
        for path in set(changed) - set(ours):
            self._changed_outside(os.path.dirname(path))
        if not ours:
            return None
        labels = [ledger.label(path) for path in paths]
        # Looked up now, since the call may move the directories that the paths lead through.
        parents = {path: _status(os.path.dirname(path)) for path in ours}

        def record(_: int) -> None:
            slots = {
                path: (
                    self._known(os.path.dirname(path), parent),
                    os.fsencode(os.path.basename(path)),
                )
                for path, parent in parents.items()
            }
            before = {path: ledger.entries[d].get(name) for path, (d, name) in slots.items()}
            after = {
                path: self._named(path, family, [*before.values()], labels[0]) for path in ours
            }
            entries = [DirectoryEntry(*slots[p], after[p]) for p in slots if after[p] != before[p]]
            if entries:
                action = _NAMING_ACTIONS[family]
                ledger.add(DirectoryChange(tuple(entries)), family, action, *labels)

        return Watch(record)

    def _named(self, path: str, family: str, before: list[int | None], label: str) -> int | None:
        """The node that a call has left at this name."""
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            return None
        node = self._ledger.by_inode.get(inode(status))
        if node is not None and family in ("rename", "link"):
            if family == "link" and status.st_nlink == 1 and node in self._unnamed:
                self._unnamed.remove(node)
                return node
            if node in before or self._ledger.has_name(node):
                return node
        return self._ledger.adopt(path, label)

    def _parent(self, path: str) -> int:
        parent = os.path.dirname(path)
        return self._known(parent, _status(parent))

    def _known(self, path: str, status: os.stat_result | None) -> int:
        node = self._ledger.by_inode.get(inode(status)) if status else None
        if node is None:
            unmodelled(f"{self._ledger.label(path)!r} was made by no call that it knows")
        return node

    def _changed_outside(self, path: str) -> None:
        if status := _status(path):
            self._ledger.flushed_outside[inode(status)] = False

    def _add_write(self, call: TracedCall, file: _File, offset_bytes: int, size_bytes: int) -> None:
        write = self._ledger.read_back(file.node, file.path, offset_bytes, size_bytes)
        name = "clone" if call.syscall.family == "clone" else call.syscall.name
        self._ledger.add(write, name, "write", file.label)

    def _add_flush(self, flush: Flush, name: str, label: str) -> None:
        # What another thread printed while the flush ran was promised before it was true.
        self._ledger.add_output()
        self._ledger.add(flush, name, "flush", label)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except PermissionError:
        # A thread that is closed to us must not pass for one that does nothing.
        if path.startswith("/proc/"):
            os.listdir("/".join(path.split("/")[:3]) + "/fd")
        return None
    except OSError:
        return None


def _last_unresolved(call: TracedCall, operand: Operand) -> str:
    parent, name = os.path.split(call.path(operand).rstrip("/"))
    return os.path.join(os.path.realpath(parent), name)


def _open_flags(call: TracedCall) -> int:
    match call.syscall.name:
        case "creat":
            return os.O_CREAT | os.O_TRUNC
        case "openat2":
            return call.word(call.arguments[2])
        case name:
            return call.arguments[1 if name == "open" else 2]


def _write_terms(call: TracedCall, size_bytes: int) -> tuple[int, bool]:
    """Where a write will land in a file of this size, and whether it is synchronous."""
    offset_bytes, flags = call.position_and_flags()
    name, given = call.syscall.name, call.arguments[3]
    options = call.arguments[5] if name == "pwritev2" else 0
    if name.startswith("pwrite") and given != _NO_OFFSET:
        offset_bytes = given
    elif name in ("splice", "copy_file_range") and given:
        offset_bytes = call.word(given)
    if options & _RWF_APPEND or (flags & os.O_APPEND and not options & _RWF_NOAPPEND):
        offset_bytes = size_bytes
    # A copy may be done by sharing extents, which pays no heed to O_SYNC on some filesystems.
    synchronous = bool(flags & os.O_DSYNC or options & _RWF_SYNCS) and name != "copy_file_range"
    return offset_bytes, synchronous
