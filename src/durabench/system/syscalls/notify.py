"""Seccomp user notification: a chosen system call waits until another process answers for it.

The watched process calls ``install`` and passes the descriptor, called the *listener*, to its parent.
The parent takes each call with ``receive``, and lets it run or fails it with ``answer``.
"""

import errno
import fcntl
import os
import platform
import struct
from contextlib import suppress
from dataclasses import dataclass

from durabench.records.errors import UntestableError
from durabench.system.syscalls import restarts, seccomp, table
from durabench.system.syscalls.stopped import StoppedCall

#: The calls that wait for an answer, by number.
_STOPPED = table.all_except({"clone", "map", "chmod", "mknod"})

_IOCTL_RECEIVE, _IOCTL_SEND, _IOCTL_ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_FLAG_CONTINUE, _FLAG_CHOSEN_NUMBER = 1, 1
#: ``struct seccomp_notif``: the id, the thread, the call's number, and its six arguments.
_NOTIFICATION = struct.Struct("=QI4xi12x6Q")
#: ``struct seccomp_notif_resp``: the id, the negated errno, and the flags.
_RESPONSE = struct.Struct("=Q8xiI")
#: ``struct seccomp_notif_addfd``: the id, the flags, our descriptor, and its number and flags there.
_NEW_DESCRIPTOR = struct.Struct("=QIIII")


@dataclass(frozen=True)
class Notification(StoppedCall):
    """A call that waits for an answer, with the id by which to give that answer."""

    id: int


def _unavailable(cause: str) -> UntestableError:
    return UntestableError(
        f"System calls cannot be stopped here ({cause}).",
        "Run on Linux 5.5 or later, on x86-64 or arm64, outside a sandbox such as gVisor.",
    )


def install(restart_calls: bool = False) -> int:
    """Make this thread's file calls wait from now on, and return the listener.

    With ``restart_calls``, a call that installs a signal handler waits too. ``restarts`` says why.
    """
    if not _STOPPED:
        raise _unavailable(f"{platform.system()} on {platform.machine()}")
    conditions = {
        number: restarts.SETS_A_HANDLER if syscall.family == "sigaction" else None
        for number, syscall in _STOPPED.items()
        if restart_calls or syscall.family != "sigaction"
    }
    if restart_calls:
        restarts.flag_present_handlers()
    try:
        return seccomp.install(seccomp.Stop.FOR_LISTENER, conditions)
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


def answer(listener: int, notification_id: int, error_number: int = 0) -> bool:
    """Let the call run, or with an ``error_number`` fail it without running it.

    Return whether the thread was still waiting for the answer.
    """
    flags = 0 if error_number else _FLAG_CONTINUE
    try:
        fcntl.ioctl(listener, _IOCTL_SEND, _RESPONSE.pack(notification_id, -error_number, flags))
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise _unavailable("the kernel cannot let a stopped call go on") from None
        # ENOENT means that the thread no longer waits, because it has died or got a signal.
        if error.errno != errno.ENOENT:
            raise
        return False
    return True


def replace_descriptor(listener: int, notification_id: int, number: int, ours: int) -> None:
    """Close a waiting thread's descriptor, and give its number to a copy of one of ours.

    Nothing happens before Linux 5.9, or if the thread no longer waits.
    """
    request = _NEW_DESCRIPTOR.pack(notification_id, _FLAG_CHOSEN_NUMBER, ours, number, os.O_CLOEXEC)
    with suppress(OSError):
        fcntl.ioctl(listener, _IOCTL_ADD_DESCRIPTOR, request)
