"""The system calls that the recorder stops, and the seccomp filter that lets all others run free."""

import os
import platform
import struct
from dataclasses import dataclass

FICLONE, FICLONERANGE = 0x40049409, 0x4020940D
#: ``O_TMPFILE`` less the ``O_DIRECTORY`` that is part of it.
O_UNNAMED = 0o20000000
CHANGING_OPEN = os.O_CREAT | os.O_TRUNC | O_UNNAMED
_MAP_SHARED = 1

#: The arguments that hold a descriptor and a path. Either may be missing.
Operand = tuple[int | None, int | None]
_FD: tuple[Operand, ...] = ((0, None),)
_PATH: tuple[Operand, ...] = ((None, 0),)
_AT: tuple[Operand, ...] = ((0, 1),)


@dataclass(frozen=True)
class Syscall:
    name: str
    #: Calls of one family are recorded alike.
    family: str
    x86_64: int
    aarch64: int | None
    operands: tuple[Operand, ...]


_SYSCALLS = (
    Syscall("open", "open", 2, None, _PATH),
    Syscall("creat", "open", 85, None, _PATH),
    Syscall("openat", "open", 257, 56, _AT),
    Syscall("openat2", "open", 437, 437, _AT),
    Syscall("write", "write", 1, 64, _FD),
    Syscall("writev", "write", 20, 66, _FD),
    Syscall("pwrite64", "write", 18, 68, _FD),
    Syscall("pwritev", "write", 296, 70, _FD),
    Syscall("pwritev2", "write", 328, 287, _FD),
    Syscall("sendfile", "write", 40, 71, _FD),
    Syscall("splice", "write", 275, 76, ((2, None),)),
    Syscall("copy_file_range", "write", 326, 285, ((2, None),)),
    Syscall("ioctl", "clone", 16, 29, _FD),
    Syscall("mmap", "map", 9, 222, ((4, None),)),
    Syscall("truncate", "resize", 76, 45, _PATH),
    Syscall("ftruncate", "resize", 77, 46, _FD),
    Syscall("fallocate", "resize", 285, 47, _FD),
    Syscall("chmod", "chmod", 90, None, _PATH),
    Syscall("fchmod", "chmod", 91, 52, _FD),
    Syscall("fchmodat", "chmod", 268, 53, _AT),
    Syscall("fchmodat2", "chmod", 452, 452, _AT),
    # An access control list sets the mode too, and is how `cp -p` sets it.
    Syscall("setxattr", "chmod", 188, 5, _PATH),
    Syscall("lsetxattr", "chmod", 189, 6, _PATH),
    Syscall("fsetxattr", "chmod", 190, 7, _FD),
    Syscall("fsync", "flush", 74, 82, _FD),
    Syscall("fdatasync", "flush", 75, 83, _FD),
    Syscall("syncfs", "sync", 306, 267, _FD),
    Syscall("sync", "sync", 162, 81, ()),
    Syscall("rename", "rename", 82, None, ((None, 0), (None, 1))),
    Syscall("renameat", "rename", 264, 38, ((0, 1), (2, 3))),
    Syscall("renameat2", "rename", 316, 276, ((0, 1), (2, 3))),
    Syscall("link", "link", 86, None, ((None, 0), (None, 1))),
    Syscall("linkat", "link", 265, 37, ((0, 1), (2, 3))),
    Syscall("symlink", "symlink", 88, None, ((None, 1),)),
    Syscall("symlinkat", "symlink", 266, 36, ((1, 2),)),
    Syscall("mknod", "mknod", 133, None, _PATH),
    Syscall("mknodat", "mknod", 259, 33, _AT),
    Syscall("mkdir", "mkdir", 83, None, _PATH),
    Syscall("mkdirat", "mkdir", 258, 34, _AT),
    Syscall("unlink", "delete", 87, None, _PATH),
    Syscall("rmdir", "delete", 84, None, _PATH),
    Syscall("unlinkat", "delete", 263, 35, _AT),
)
_AUDIT_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

#: Empty on a processor whose numbers are not known.
BY_NUMBER: dict[int, Syscall] = {
    number: syscall
    for syscall in _SYSCALLS
    if (number := getattr(syscall, platform.machine(), None)) is not None
}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRACE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x7FF00000)
# Imports make these calls by the thousand, so they stop only if this argument passes a test.
_CONDITIONS = {
    "open": (1, _IF_ANY_BIT, (CHANGING_OPEN,)),
    "openat": (2, _IF_ANY_BIT, (CHANGING_OPEN,)),
    "mmap": (3, _IF_ANY_BIT, (_MAP_SHARED,)),
    "ioctl": (1, _IF_EQUAL, (FICLONE, FICLONERANGE)),
}


def filter_program() -> bytes:
    """Classic BPF over ``struct seccomp_data``: number, architecture, address, then arguments."""
    architecture = _AUDIT_ARCHITECTURES[platform.machine()]
    lines = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), _ALLOW, (_LOAD, 0, 0, 0)]
    for number, syscall in BY_NUMBER.items():
        body = [_TRACE]
        if syscall.name in _CONDITIONS:
            argument, test, values = _CONDITIONS[syscall.name]
            body = [(_LOAD, 0, 0, 16 + 8 * argument)]
            body += [line for value in values for line in ((test, 0, 1, value), _TRACE)]
            body.append(_ALLOW)
        lines += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *line) for line in (*lines, _ALLOW))
