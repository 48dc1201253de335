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
from durabench.system.syscalls import restarts, seccomp
from durabench.system.syscalls.selection import CHANGES, PAUSABLE, Selection
from durabench.system.syscalls.stopped import StoppedCall

_IOCTL_RECEIVE, _IOCTL_SEND, _IOCTL_ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_IOCTL_SET_FLAGS = 0x40082104
_FLAG_CONTINUE, _FLAG_CHOSEN_NUMBER, _FLAG_SAME_CORE = 1, 1, 1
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


def install(restart_calls: bool = False, selection: Selection = CHANGES, output: int = 1) -> int:
    """Make this thread's selected calls wait from now on, and return the listener.

    A write to the descriptor ``output`` always waits. With ``restart_calls``, so does a call that
    installs a signal handler. ``restarts`` says why.
    """
    if not PAUSABLE:
        raise _unavailable(f"{platform.system()} on {platform.machine()}")
    if restart_calls:
        restarts.flag_present_handlers()
    try:
        rules = selection.conditions(output, restart_calls)
        listener = seccomp.install(seccomp.Stop.FOR_LISTENER, rules)
    except OSError as error:
        raise _unavailable(f"seccomp: {error.strerror}") from None
    # From Linux 6.6 on, the two sides can take turns on one core, which makes a call much cheaper.
    with suppress(OSError):
        fcntl.ioctl(listener, _IOCTL_SET_FLAGS, _FLAG_SAME_CORE)
    return listener


def receive(listener: int) -> Notification | None:
    """Return the call that is waiting, or ``None`` if its thread has since died or got a signal."""
    buffer = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _IOCTL_RECEIVE, buffer)
    except FileNotFoundError:
        return None
    notification_id, thread_id, number, *arguments = _NOTIFICATION.unpack(buffer)
    return Notification(thread_id, PAUSABLE[number], tuple(arguments), notification_id)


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
