"""Seccomp user notification: a chosen system call waits until another process answers for it.

The watched process calls ``install`` and passes the descriptor, called the *listener*, to its parent.
The parent takes each call with ``receive``, and lets it run or fails it with ``answer``.
"""

import errno
import fcntl
import platform
import struct
from dataclasses import dataclass

from durabench.records.errors import UntestableError
from durabench.system.syscalls import seccomp, table
from durabench.system.syscalls.stopped import StoppedCall

#: The calls that wait for an answer, by number.
_STOPPED = table.all_except({"clone", "map", "chmod", "mknod", "sync"})

_IOCTL_RECEIVE, _IOCTL_SEND = 0xC0502100, 0xC0182101
_FLAG_CONTINUE = 1
#: ``struct seccomp_notif``: the id, the thread, the call's number, and its six arguments.
_NOTIFICATION = struct.Struct("=QI4xi12x6Q")
#: ``struct seccomp_notif_resp``: the id, the negated errno, and the flags.
_RESPONSE = struct.Struct("=Q8xiI")


@dataclass(frozen=True)
class Notification(StoppedCall):
    """A call that waits for an answer, with the id by which to give that answer."""

    id: int


def _unavailable(cause: str) -> UntestableError:
    return UntestableError(
        f"System calls cannot be stopped here ({cause}).",
        "Run on Linux 5.5 or later, on x86-64 or arm64, outside a sandbox such as gVisor.",
    )


def install() -> int:
    """Make this thread's file calls wait from now on, and return the listener."""
    if not _STOPPED:
        raise _unavailable(f"{platform.system()} on {platform.machine()}")
    try:
        return seccomp.install(seccomp.Stop.FOR_LISTENER, dict.fromkeys(_STOPPED))
    except OSError as error:
        raise _unavailable(f"seccomp: {error.strerror}") from None


def receive(listener: int) -> Notification | None:
    """Return the call that is waiting, or ``None`` if its thread has since died or got a signal."""
    buffer = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _IOCTL_RECEIVE, buffer)
    except FileNotFoundError:
        return None
    notification_id, thread_id, number, *arguments = _NOTIFICATION.unpack(buffer)
    return Notification(thread_id, _STOPPED[number], tuple(arguments), notification_id)


def answer(listener: int, notification_id: int, error_number: int = 0) -> None:
    """Let the call run, or with an ``error_number`` fail it without running it."""
    flags = 0 if error_number else _FLAG_CONTINUE
    try:
        fcntl.ioctl(listener, _IOCTL_SEND, _RESPONSE.pack(notification_id, -error_number, flags))
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise _unavailable("the kernel cannot let a stopped call go on") from None
        # ENOENT means that the thread no longer waits, because it has died or got a signal.
        if error.errno != errno.ENOENT:
            raise
