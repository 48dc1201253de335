"""The system calls that change or flush files, with their numbers and the roles of their arguments.

Calls that do the same thing form a *family*: ``rename``, ``renameat`` and ``renameat2`` are one.
Each way of watching a program chooses the families that it stops.
"""

import platform
import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from durabench.records.schema import Action

Family = Literal[
    "open",
    "close",
    "write",
    "clone",
    "map",
    "resize",
    "chmod",
    "flush",
    "flush_range",
    "syncfs",
    "sync",
    "rename",
    "link",
    "symlink",
    "mknod",
    "mkdir",
    "delete",
    "sigaction",
    "read",
    "submit",
    "seek",
    "lock",
    "times",
]

#: The word by which a result file's events describe a call of each family.
ACTIONS: dict[Family, Action] = {
    "open": "open",
    "close": "close",
    "write": "write",
    "resize": "resize",
    "flush": "flush",
    "flush_range": "flush",
    "syncfs": "flush",
    "sync": "flush",
    "rename": "rename",
    "link": "link",
    "symlink": "link",
    "mknod": "open",
    "mkdir": "mkdir",
    "delete": "delete",
    "read": "read",
}


class Operand(NamedTuple):
    """The positions of the arguments by which a call names one file. Either may be absent."""

    descriptor: int | None
    path: int | None


@dataclass(frozen=True)
class Syscall:
    """One system call, and where its arguments say what it works on."""

    name: str
    family: Family
    #: Its number on each processor. arm64 lacks the older forms, such as ``open``.
    x86_64: int
    aarch64: int | None
    #: The files that it works on. For a copy, this is only the destination.
    operands: tuple[Operand, ...]
    #: The positions of the flags of an open, and of the length of a write, if one argument has them.
    flags_argument: int | None = None
    length_argument: int | None = None


_FD = (Operand(0, None),)
_THIRD_FD = (Operand(2, None),)
_PATH = (Operand(None, 0),)
_TWO_PATHS = (Operand(None, 0), Operand(None, 1))
_AT = (Operand(0, 1),)
_TWO_ATS = (Operand(0, 1), Operand(2, 3))

_SYSCALLS = (
    Syscall("open", "open", 2, None, _PATH, flags_argument=1),
    Syscall("creat", "open", 85, None, _PATH),
    Syscall("openat", "open", 257, 56, _AT, flags_argument=2),
    Syscall("openat2", "open", 437, 437, _AT),
    Syscall("close", "close", 3, 57, _FD),
    Syscall("write", "write", 1, 64, _FD, length_argument=2),
    Syscall("writev", "write", 20, 66, _FD),
    Syscall("pwrite64", "write", 18, 68, _FD, length_argument=2),
    Syscall("pwritev", "write", 296, 70, _FD),
    Syscall("pwritev2", "write", 328, 287, _FD),
    Syscall("sendfile", "write", 40, 71, _FD, length_argument=3),
    Syscall("splice", "write", 275, 76, _THIRD_FD, length_argument=4),
    Syscall("copy_file_range", "write", 326, 285, _THIRD_FD, length_argument=4),
    Syscall("ioctl", "clone", 16, 29, _FD),
    Syscall("mmap", "map", 9, 222, (Operand(4, None),)),
    Syscall("truncate", "resize", 76, 45, _PATH),
    Syscall("ftruncate", "resize", 77, 46, _FD),
    Syscall("fallocate", "resize", 285, 47, _FD),
    Syscall("chmod", "chmod", 90, None, _PATH),
    Syscall("fchmod", "chmod", 91, 52, _FD),
    Syscall("fchmodat", "chmod", 268, 53, _AT),
    Syscall("fchmodat2", "chmod", 452, 452, _AT),
    # Setting an access control list sets the mode too, and `cp -p` sets the mode that way.
    Syscall("setxattr", "chmod", 188, 5, _PATH),
    Syscall("lsetxattr", "chmod", 189, 6, _PATH),
    Syscall("fsetxattr", "chmod", 190, 7, _FD),
    Syscall("fsync", "flush", 74, 82, _FD),
    Syscall("fdatasync", "flush", 75, 83, _FD),
    Syscall("sync_file_range", "flush_range", 277, 84, _FD),
    # It names its file by an address in memory, so it has no operand.
    Syscall("msync", "flush_range", 26, 227, ()),
    Syscall("syncfs", "syncfs", 306, 267, _FD),
    Syscall("sync", "sync", 162, 81, ()),
    Syscall("rename", "rename", 82, None, _TWO_PATHS),
    Syscall("renameat", "rename", 264, 38, _TWO_ATS),
    Syscall("renameat2", "rename", 316, 276, _TWO_ATS),
    Syscall("link", "link", 86, None, _TWO_PATHS),
    Syscall("linkat", "link", 265, 37, _TWO_ATS),
    Syscall("symlink", "symlink", 88, None, (Operand(None, 1),)),
    Syscall("symlinkat", "symlink", 266, 36, (Operand(1, 2),)),
    Syscall("mknod", "mknod", 133, None, _PATH),
    Syscall("mknodat", "mknod", 259, 33, _AT),
    Syscall("mkdir", "mkdir", 83, None, _PATH),
    Syscall("mkdirat", "mkdir", 258, 34, _AT),
    Syscall("unlink", "delete", 87, None, _PATH),
    Syscall("rmdir", "delete", 84, None, _PATH),
    Syscall("unlinkat", "delete", 263, 35, _AT),
    # It touches no file. ``restarts`` explains why the interceptor may stop it.
    Syscall("rt_sigaction", "sigaction", 13, 134, ()),
)
#: These change no file by themselves, so they are stopped only for a watcher that asks for them.
_ON_REQUEST = (
    Syscall("read", "read", 0, 63, _FD),
    Syscall("readv", "read", 19, 65, _FD),
    Syscall("pread64", "read", 17, 67, _FD),
    Syscall("preadv", "read", 295, 69, _FD),
    Syscall("preadv2", "read", 327, 286, _FD),
    Syscall("io_submit", "submit", 209, 2, ()),
    Syscall("io_uring_setup", "submit", 425, 425, ()),
    Syscall("io_uring_enter", "submit", 426, 426, ()),
)


def all_except(families: Container[Family]) -> dict[int, Syscall]:
    """Return the calls of all other families, by their numbers on this machine.

    The result is empty on a system or processor whose numbers are not in the table.
    """
    return _by_number(syscall for syscall in _SYSCALLS if syscall.family not in families)


def on_request() -> dict[int, Syscall]:
    """Return the calls that read a file or queue requests, which ``all_except`` leaves out."""
    return _by_number(_ON_REQUEST)


def _by_number(syscalls: Iterable[Syscall]) -> dict[int, Syscall]:
    return {
        number: syscall
        for syscall in syscalls
        if sys.platform == "linux"
        and (number := getattr(syscall, platform.machine(), None)) is not None
    }
