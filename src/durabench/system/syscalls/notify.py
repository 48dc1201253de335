"""Linux's seccomp user notification, from ctypes: a chosen system call waits for our answer.

Needs no privileges, and holds for every thread and child started afterwards.
"""

import ctypes
import errno
import fcntl
import os
import platform
import struct
import sys
from dataclasses import dataclass

from durabench.records.errors import UntestableError

# Each call's number on x86-64 and on arm64, which lacks the older forms.
_CALLS: dict[str, tuple[int, int | None]] = {
    "write": (1, 64),
    "open": (2, None),
    "close": (3, 57),
    "pwrite64": (18, 68),
    "writev": (20, 66),
    "msync": (26, 227),
    "sendfile": (40, 71),
    "fsync": (74, 82),
    "fdatasync": (75, 83),
    "truncate": (76, 45),
    "ftruncate": (77, 46),
    "rename": (82, None),
    "mkdir": (83, None),
    "rmdir": (84, None),
    "creat": (85, None),
    "link": (86, None),
    "unlink": (87, None),
    "symlink": (88, None),
    "openat": (257, 56),
    "mkdirat": (258, 34),
    "unlinkat": (263, 35),
    "renameat": (264, 38),
    "linkat": (265, 37),
    "symlinkat": (266, 36),
    "splice": (275, 76),
    "sync_file_range": (277, 84),
    "fallocate": (285, 47),
    "pwritev": (296, 70),
    "syncfs": (306, 267),
    "renameat2": (316, 276),
    "copy_file_range": (326, 285),
    "pwritev2": (328, 287),
    "openat2": (437, 437),
}
# Column in the table above, audit architecture, and the number of seccomp itself.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
_MACHINE = _MACHINES.get(platform.machine()) if sys.platform == "linux" else None
_NAMES = {
    number: name
    for name, numbers in _CALLS.items()
    if _MACHINE and (number := numbers[_MACHINE[0]]) is not None
}

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER, _CONTINUE = 38, 1, 8, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_RESPONSE = struct.Struct("=QqiI")


@dataclass(frozen=True)
class Notification:
    id: int
    thread_id: int
    name: str
    arguments: tuple[int, ...]


def _unavailable(cause: str) -> UntestableError:
    return UntestableError(
        f"System calls cannot be stopped here ({cause}).",
        "Run on Linux 5.5 or later, on x86-64 or arm64, outside a sandbox such as gVisor.",
    )


def install() -> int:
    """Makes this thread's file calls wait, and returns the descriptor on which to answer them."""
    if _MACHINE is None:
        raise _unavailable(f"{platform.system()} on {platform.machine()}")
    _, architecture, seccomp = _MACHINE
    count = len(_NAMES)
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, count + 1, architecture), (_LOAD, 0, 0, 0)]
    program += [(_JUMP_IF_EQUAL, count - index, 0, number) for index, number in enumerate(_NAMES)]
    program += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    listener: int = libc.syscall(seccomp, _SET_MODE_FILTER, _NEW_LISTENER, header)
    if listener < 0:
        raise _unavailable(f"seccomp: {os.strerror(ctypes.get_errno())}")
    return listener


def receive(listener: int) -> Notification | None:
    """The call that is waiting, or ``None`` if its thread has since died or been signalled."""
    buffer = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except FileNotFoundError:
        return None
    cookie, thread_id, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
    return Notification(cookie, thread_id, _NAMES[number], tuple(arguments))


def answer(listener: int, notification_id: int, error_number: int = 0) -> None:
    """Lets the call go ahead, or fails it without running it."""
    flags = 0 if error_number else _CONTINUE
    try:
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(notification_id, 0, -error_number, flags))
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise _unavailable("the kernel cannot let a stopped call go on") from None
        if error.errno != errno.ENOENT:
            raise
