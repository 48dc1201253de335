"""What a stopped system call is about to do to the directory under test."""

import ctypes
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from durabench.records.schema import Action
from durabench.records.sizes import format_size
from durabench.system.syscalls.notify import Notification

_AT_FDCWD = -100
_PATH_MAX = 4096
_CHANGING_OPEN = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# Each call's action, and for each file that it names, which arguments hold its descriptor and its path.
_Operand = tuple[int | None, int | None]
_TABLE: tuple[tuple[str, Action, tuple[_Operand, ...]], ...] = (
    ("open creat", "open", ((None, 0),)),
    ("openat openat2", "open", ((0, 1),)),
    ("write writev pwrite64 pwritev pwritev2 sendfile", "write", ((0, None),)),
    ("copy_file_range splice", "write", ((2, None),)),
    ("ftruncate fallocate", "resize", ((0, None),)),
    ("truncate", "resize", ((None, 0),)),
    ("fsync fdatasync sync_file_range syncfs", "flush", ((0, None),)),
    ("msync", "flush", ()),
    ("close", "close", ((0, None),)),
    ("rename", "rename", ((None, 0), (None, 1))),
    ("renameat renameat2", "rename", ((0, 1), (2, 3))),
    ("link", "link", ((None, 0), (None, 1))),
    ("linkat", "link", ((0, 1), (2, 3))),
    ("symlink", "link", ((None, 1),)),
    ("symlinkat", "link", ((1, 2),)),
    ("mkdir", "mkdir", ((None, 0),)),
    ("mkdirat", "mkdir", ((0, 1),)),
    ("unlink rmdir", "delete", ((None, 0),)),
    ("unlinkat", "delete", ((0, 1),)),
)
_SIGNATURES = {
    name: (action, operands) for names, action, operands in _TABLE for name in names.split()
}
_LENGTH_ARGUMENT = {"write": 2, "pwrite64": 2, "sendfile": 3, "copy_file_range": 4, "splice": 4}
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}


@dataclass(frozen=True)
class FileCall:
    """A call that changes or flushes something under the directory, stopped before it runs."""

    notification: Notification
    action: Action
    #: Relative to the directory where they are inside it.
    paths: tuple[str, ...]
    #: The length asked of a write, where one argument gives it.
    size_bytes: int | None = None

    def __str__(self) -> str:
        size = f" ({format_size(self.size_bytes)})" if self.size_bytes else ""
        return f"{self.notification.name} {' -> '.join(self.paths)}{size}"

    @property
    def descriptor(self) -> Path | None:
        """The writer's own open file, for a call that works on one."""
        operands = _SIGNATURES[self.notification.name][1]
        if not operands or operands[0][1] is not None:
            return None
        return Path(_descriptor_link(self.notification, operands[0][0]))

    @property
    def offset_bytes(self) -> int | None:
        """Where a plain write will land."""
        if self.notification.name not in ("write", "pwrite64") or not (file := self.descriptor):
            return None
        position, flags = position_and_flags(file)
        if flags & os.O_APPEND:
            return file.stat().st_size
        return position if self.notification.name == "write" else self.notification.arguments[3]


def position_and_flags(descriptor: Path) -> tuple[int, int]:
    """Of the open file behind a link in ``/proc/PID/fd``."""
    info = descriptor.parent.with_name("fdinfo") / descriptor.name
    _, position, _, flags, *_ = info.read_bytes().split()
    return int(position), int(flags, 8)


def decode(notification: Notification, directory: Path) -> FileCall | None:
    """The call, or ``None`` if it leaves ``directory`` (a resolved path) alone."""
    action, operands = _SIGNATURES[notification.name]
    arguments = notification.arguments
    flags = _FLAGS_ARGUMENT.get(notification.name)
    if flags is not None and not arguments[flags] & _CHANGING_OPEN:
        return None
    try:
        paths = [_path(notification, *operand) for operand in operands] or _mapped(notification)
        if not any(path.is_relative_to(directory) for path in paths):
            return None
        if action == "close" and not _open_for_writing(notification):
            return None
        if _bound_to_fail(action, paths):
            return None
    except (FileNotFoundError, ProcessLookupError, NotADirectoryError):
        # A bad descriptor, or a thread that has gone: the call will do nothing.
        return None
    names = (p.relative_to(directory) if p.is_relative_to(directory) else p.name for p in paths)
    length = _LENGTH_ARGUMENT.get(notification.name)
    return FileCall(
        notification, action, tuple(map(str, names)), arguments[length] if length else None
    )


def _bound_to_fail(action: Action, paths: list[Path]) -> bool:
    """Programs try these and go on. In a timeline they would pass for things that happened."""
    if action == "rename":
        return paths[0].parent.stat().st_dev != paths[1].parent.stat().st_dev
    return action in ("mkdir", "delete") and os.path.lexists(paths[0]) == (action == "mkdir")


def _descriptor_link(notification: Notification, argument: int | None) -> str:
    number = _AT_FDCWD if argument is None else ctypes.c_int(notification.arguments[argument]).value
    return f"/proc/{notification.thread_id}/" + ("cwd" if number == _AT_FDCWD else f"fd/{number}")


def _open_for_writing(notification: Notification) -> bool:
    return bool(os.lstat(_descriptor_link(notification, 0)).st_mode & stat.S_IWUSR)


def _path(notification: Notification, descriptor: int | None, text: int | None) -> Path:
    name = "" if text is None else _string(notification, notification.arguments[text])
    if not name.startswith("/"):
        name = os.path.join(os.readlink(_descriptor_link(notification, descriptor)), name)
    if text is None:
        return Path(name)
    parent, last = os.path.split(name.rstrip("/"))
    return Path(os.path.realpath(parent), last)


def _string(notification: Notification, address: int) -> str:
    with open(f"/proc/{notification.thread_id}/mem", "rb", buffering=0) as memory:
        try:
            data = os.pread(memory.fileno(), _PATH_MAX, address)
        except (OSError, OverflowError):
            return ""
    return os.fsdecode(data.partition(b"\0")[0])


def _mapped(notification: Notification) -> list[Path]:
    """The file mapped at the address in the first argument."""
    with open(f"/proc/{notification.thread_id}/maps", errors="surrogateescape") as maps:
        for line in maps:
            fields = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(part, 16) for part in fields[0].split("-"))
            if start <= notification.arguments[0] < end:
                return [Path(name) for name in fields[5:]]
    return []
