"""Siblings: the temporary files that saves write before they rename them into place.

A killed save leaves its sibling behind, and a later save clears it away. To tell the two apart, a
writer holds a lock on its sibling until the rename. The kernel releases the lock when the process
dies, so a sibling that can be locked has no writer.

On a network mount a sibling is closed before its rename, so it can hold no lock. There its name says
which process writes it.
"""

import errno
import fcntl
import os
import re
import socket
import time
import zlib
from contextlib import suppress
from pathlib import Path

from durabench.checkpoint.runtime.process_identity import ProcessIdentity

_NAME = re.compile(r"\.durabench-(?P<host>[0-9a-f]{8})-[0-9a-f]{16}\.tmp")
_UNLOCKED_NAME = re.compile(r"\.durabench-([0-9a-f]{16})-([0-9]+)-([0-9]+)-[0-9a-f]{16}\.tmp")
_ATTEMPTS = 100
#: A sibling whose writer cannot be seen from this host counts as abandoned once it is this old.
ABANDONED_AFTER_S = 3600


def unlocked_path(directory: Path) -> Path:
    """Return a new path for a sibling that will hold no lock."""
    scope, pid, start_ticks = ProcessIdentity.current()
    return directory / f".durabench-{scope}-{pid}-{start_ticks}-{os.urandom(8).hex()}.tmp"


def create(directory: Path, mode: int) -> tuple[Path, int]:
    """Create a sibling, and return its path and a descriptor that holds its lock."""
    for _ in range(_ATTEMPTS):
        path = directory / f".durabench-{_host()}-{os.urandom(8).hex()}.tmp"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        claimed = False
        try:
            # Until it is locked, another save may take it for a leftover and remove it.
            claimed = _lock(descriptor, fcntl.LOCK_EX) is not False and os.path.lexists(path)
        finally:
            if not claimed:
                remove(path)
                os.close(descriptor)
        if claimed:
            return path, descriptor
    raise OSError(errno.EBUSY, "Something keeps removing or locking new files", str(directory))


def release(descriptor: int) -> None:
    # A child forked during the save shares the lock, so closing alone would not drop it.
    _lock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def clear_abandoned(directory: Path) -> None:
    """Remove every sibling that has no writer, whichever file it was meant to replace.

    The save after a kill often has another name, such as that of a later step.
    """
    with suppress(OSError):
        for name in os.listdir(directory):
            if match := _NAME.fullmatch(name):
                with suppress(OSError):
                    _clear_if_abandoned(directory / name, from_here=match["host"] == _host())
            elif match := _UNLOCKED_NAME.fullmatch(name):
                writer = ProcessIdentity(match[1], int(match[2]), int(match[3]))
                with suppress(OSError):
                    _clear_if_ended(directory / name, writer)


def _clear_if_ended(path: Path, writer: ProcessIdentity) -> None:
    running = writer.is_running()
    if running is False or (running is None and _is_old(path.lstat())):
        path.unlink()


def _is_old(status: os.stat_result) -> bool:
    return time.time() - status.st_mtime > ABANDONED_AFTER_S


def _clear_if_abandoned(path: Path, from_here: bool) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        locked = _lock(descriptor, fcntl.LOCK_SH)
        old = _is_old(os.fstat(descriptor))
        if (locked and from_here) or (locked is not False and old):
            path.unlink()
    finally:
        os.close(descriptor)


def _lock(descriptor: int, kind: int) -> bool | None:
    """Return whether the lock was acquired, or ``None`` if the filesystem has no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
