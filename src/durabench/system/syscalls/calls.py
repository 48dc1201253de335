"""Works out what an intercepted system call is about to do to the directory under test."""

import errno
import os
import re
import stat
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from durabench.records.schema import Action
from durabench.records.sizes import format_size
from durabench.system.syscalls.arguments import OPEN_TO_CHANGE, open_flags, write_target
from durabench.system.syscalls.notify import Notification
from durabench.system.syscalls.stopped import resolve_parent
from durabench.system.syscalls.table import ACTIONS

_EXCHANGE = 0x2
_OPEN_TO_LIST = os.O_DIRECTORY | os.O_NONBLOCK
_DESCRIPTOR_LINK = re.compile(r"/proc/[0-9]+/(cwd|fd/[0-9]+)")
#: The descriptor or the path is bad, or the thread has gone, so the call will do nothing.
_NOTHING_THERE = (errno.ENOENT, errno.ESRCH, errno.ENOTDIR, errno.ESTALE)


@dataclass(frozen=True)
class FileCall:
    """A call that reads, changes or flushes something under the directory, stopped before it runs."""

    notification: Notification
    action: Action
    #: A path inside the directory is relative to it. Of a path outside, only the last name is kept.
    paths: tuple[str, ...]
    #: The same files by their absolute paths.
    places: tuple[Path, ...]
    #: The length of a write, if a single argument gives it.
    size_bytes: int | None = None
    #: The flags of an open.
    flags: int = 0

    def __str__(self) -> str:
        size = f" ({format_size(self.size_bytes)})" if self.size_bytes else ""
        return f"{self.notification.name} {' -> '.join(self.paths)}{size}"

    @property
    def transfers(self) -> bool:
        """Whether it reads or writes an open file's bytes."""
        return self.notification.syscall.family in ("read", "write")

    @property
    def lists(self) -> bool:
        """Whether it opens a folder as the C library does in order to list it."""
        return self.flags & _OPEN_TO_LIST == _OPEN_TO_LIST

    @property
    def flushes_everything(self) -> bool:
        """Whether it flushes the directory's whole filesystem."""
        return self.notification.syscall.family in ("sync", "syncfs")

    @property
    def exchanges(self) -> bool:
        """Whether it is a rename that swaps its two names."""
        notification = self.notification
        return notification.name == "renameat2" and bool(notification.arguments[4] & _EXCHANGE)

    @property
    def can_fail(self) -> bool:
        """``sync`` has no way to report an error."""
        return self.notification.name != "sync"

    @property
    def synchronous(self) -> bool:
        """Whether it is a write that flushes its own bytes, as under ``O_DSYNC``."""
        try:
            return self.action == "write" and write_target(self.notification, 0).synchronous
        except OSError:
            return False  # The thread has gone, so the call will do nothing.

    @property
    def descriptor(self) -> Path | None:
        """A link in ``/proc`` to the writer's open file, if the call works on a descriptor."""
        operands = self.notification.syscall.operands
        if not operands or operands[0].path is not None:
            return None
        return Path(self.notification.first_path())

    @property
    def offset_bytes(self) -> int | None:
        """Where in its file a ``write`` or ``pwrite64`` will land. ``None`` for any other call."""
        if self.notification.name not in ("write", "pwrite64"):
            return None
        file_size_bytes = os.stat(self.notification.first_path()).st_size
        return write_target(self.notification, file_size_bytes).offset_bytes


def decode(notification: Notification, directory: Path) -> FileCall | None:
    """Describe the call, or return ``None`` if it leaves ``directory`` (a resolved path) alone."""
    syscall = notification.syscall
    action, flags = ACTIONS[syscall.family], 0
    try:
        if not (located := _located(_paths(notification, directory), directory)):
            return None
        names, places = located
        if action == "open":
            flags = open_flags(notification)
            action = "open" if flags & OPEN_TO_CHANGE else "read"
        if action == "close" and not _is_open_for_writing(notification):
            return None
        if _is_bound_to_fail(action, places):
            return None
    except OSError as error:
        if error.errno not in _NOTHING_THERE:
            raise
        return None
    length = syscall.length_argument
    size_bytes = None if length is None else notification.arguments[length]
    return FileCall(notification, action, names, places, size_bytes, flags)


@lru_cache(maxsize=1024)
def _located(
    paths: tuple[str, ...], directory: Path
) -> tuple[tuple[str, ...], tuple[Path, ...]] | None:
    """Return a call's ``paths`` and ``places``, or ``None`` if they all lie outside the directory."""
    places = tuple(map(Path, paths))
    if not any(place.is_relative_to(directory) for place in places):
        return None
    names = (p.relative_to(directory) if p.is_relative_to(directory) else p.name for p in places)
    return tuple(map(str, names)), places


def _paths(notification: Notification, directory: Path) -> tuple[str, ...]:
    """Return the absolute path of each file that the call works on."""
    name, operands = notification.name, notification.syscall.operands
    if name == "sync":
        return (str(directory),)
    if name == "syncfs":
        # Any descriptor on the same filesystem will do, even one from outside the directory.
        same = os.stat(notification.first_path()).st_dev == directory.stat().st_dev
        return (str(directory),) if same else ()
    if name == "msync":
        mapped = notification.mapped_file(address=notification.arguments[0])
        return (mapped,) if mapped else ()
    if operands[0].path is None:
        return (os.readlink(notification.first_path()),)
    return tuple(
        os.readlink(path) if _DESCRIPTOR_LINK.fullmatch(path) else resolve_parent(path)
        for path in map(notification.path, operands)
    )


def _is_open_for_writing(notification: Notification) -> bool:
    """The permissions of a descriptor's link in ``/proc`` show how the file was opened."""
    return bool(os.lstat(notification.first_path()).st_mode & stat.S_IWUSR)


def _is_bound_to_fail(action: Action, paths: tuple[Path, ...]) -> bool:
    """Recognise the calls that programs try, and carry on from when they fail.

    The interceptor never sees a result, so a timeline would show these calls as if they had worked.
    """
    if action == "rename":
        return paths[0].parent.stat().st_dev != paths[1].parent.stat().st_dev
    if action == "mkdir":
        return os.path.lexists(paths[0])
    return action == "delete" and not os.path.lexists(paths[0])
