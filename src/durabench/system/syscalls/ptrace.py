"""Linux's ptrace, from ctypes, and the view of a stopped thread that ``/proc`` gives."""

import ctypes
import errno
import os
import platform
import re
import struct
import sys
from dataclasses import dataclass
from typing import NoReturn

from durabench.records.errors import UntestableError
from durabench.system.syscalls import table
from durabench.system.syscalls.table import Operand, Syscall

CONTINUE, UNTIL_RETURN, LISTEN = 7, 24, 0x4208
EVENT_SECCOMP, EVENT_STOP = 7, 128
#: The stop signal of a call that has returned.
RETURNED = 0x85
WAIT_ALL = 0x40000000

_SEIZE, _GET_SYSCALL_INFO = 0x4206, 0x420E
# Mark returns, follow fork, vfork and clone, take seccomp's stops, and let none outlive the tracer.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x80 | 0x100000
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 4, 22, 38, 2
_ENTRY, _EXIT = struct.Struct("=24xQ6Q8x"), struct.Struct("=24xq")
_AT_FDCWD = -100
_PATH_MAX = 4096
_OWN_PROC = re.compile(r"^(?:/proc/(?:thread-)?self|/dev(?=/fd/))(?=/)")
_LIBC = ctypes.CDLL(None, use_errno=True)


def _refuse(cause: str) -> NoReturn:
    raise UntestableError(
        f"System calls cannot be recorded here ({cause}).",
        "The model engine needs Linux 5.3 or later on x86-64 or arm64, and leave to ptrace its own "
        "children: kernel.yama.ptrace_scope below 2, no debugger attached, and in a container that "
        "forbids it, --cap-add SYS_PTRACE.",
    )


def check_platform() -> None:
    if sys.platform != "linux" or not table.BY_NUMBER:
        _refuse(f"{platform.system()} on {platform.machine()}")


def _request(request: int, thread_id: int, address: int, data: int) -> None:
    if _LIBC.ptrace(*map(ctypes.c_long, (request, thread_id, address, data))) < 0:
        number = ctypes.get_errno()
        if number == errno.ESRCH:
            raise ProcessLookupError(number, os.strerror(number))
        _refuse(f"ptrace: {os.strerror(number)}")


def become_traceable() -> None:
    """A process that has changed its user is closed to tracers, and so are those that it forks."""
    _LIBC.prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)


def seize(pid: int) -> None:
    _request(_SEIZE, pid, 0, _OPTIONS)


def install_filter() -> None:
    """From here on the listed calls stop for the tracer, in every thread and child to come."""
    program = table.filter_program()
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    _LIBC.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if _LIBC.prctl(_PR_SET_SECCOMP, _MODE_FILTER, header, 0, 0) < 0:
        _refuse(f"seccomp: {os.strerror(ctypes.get_errno())}")


def resume(thread_id: int, how: int = CONTINUE, signal_number: int = 0) -> None:
    _request(how, thread_id, 0, signal_number)


def _syscall_info(thread_id: int) -> bytes:
    buffer = ctypes.create_string_buffer(_ENTRY.size)
    _request(_GET_SYSCALL_INFO, thread_id, _ENTRY.size, ctypes.addressof(buffer))
    return buffer.raw


def result(thread_id: int) -> int:
    """What the call returned: a negated errno if it failed."""
    return int(_EXIT.unpack_from(_syscall_info(thread_id))[0])


@dataclass(frozen=True)
class TracedCall:
    """A call that its thread is stopped at."""

    thread_id: int
    syscall: Syscall
    arguments: tuple[int, ...]

    def memory(self, address: int, size_bytes: int) -> bytes:
        """Nothing at a bad address, which the kernel is about to refuse too."""
        with open(f"/proc/{self.thread_id}/mem", "rb", buffering=0) as memory:
            try:
                return os.pread(memory.fileno(), size_bytes, address)
            except (OSError, OverflowError):
                return b""

    def word(self, address: int) -> int:
        return int.from_bytes(self.memory(address, 8), sys.byteorder)

    def descriptor_path(self, number: int) -> str:
        return f"/proc/{self.thread_id}/" + ("cwd" if number == _AT_FDCWD else f"fd/{number}")

    def path(self, operand: Operand) -> str:
        """A path that means to us what the operand means to the thread."""
        descriptor, text = operand
        base = self.descriptor_path(_AT_FDCWD if descriptor is None else self._integer(descriptor))
        raw = b"" if text is None else self.memory(self.arguments[text], _PATH_MAX)
        name = _OWN_PROC.sub(f"/proc/{self.thread_id}", os.fsdecode(raw.partition(b"\0")[0]))
        return os.path.join(base, name) if name else base

    def position_and_flags(self) -> tuple[int, int]:
        """Those of the open file that the call works on, shared by its dups and forks."""
        number = self._integer(self.syscall.operands[0][0] or 0)
        with open(f"/proc/{self.thread_id}/fdinfo/{number}", "rb", buffering=0) as info:
            _, position, _, flags, *_ = info.read(256).split()
        return int(position), int(flags, 8)

    def _integer(self, argument: int) -> int:
        return ctypes.c_int(self.arguments[argument]).value


def stopped_call(thread_id: int) -> TracedCall | None:
    """``None`` for a stop that the subject's own seccomp filter asked for."""
    number, *arguments = _ENTRY.unpack(_syscall_info(thread_id))
    syscall = table.BY_NUMBER.get(number)
    return TracedCall(thread_id, syscall, tuple(arguments)) if syscall else None
