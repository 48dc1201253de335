"""ptrace: a tracer stops a chosen system call of its child, both before and after the call runs.

The tracer calls ``seize`` on the child, and the child then calls ``install_filter``. Only the calls
that the filter picks ever stop, so the rest of the program runs at full speed.
"""

import ctypes
import mmap
import platform
import struct
from collections.abc import Mapping
from typing import NoReturn

from durabench.records.errors import UntestableError
from durabench.system.linux.libc import LIBC, checked, set_process_option
from durabench.system.syscalls import seccomp, table
from durabench.system.syscalls.arguments import CHANGING_OPEN, FICLONE, FICLONERANGE
from durabench.system.syscalls.seccomp import Condition, Match
from durabench.system.syscalls.stopped import StoppedCall

#: The ways to resume a thread: ``PTRACE_CONT``, ``PTRACE_SYSCALL`` and ``PTRACE_LISTEN``.
CONTINUE, UNTIL_RETURN, LISTEN = 7, 24, 0x4208
#: Why a thread has stopped, as ``stop_event`` gives it.
EVENT_SECCOMP, EVENT_STOP = 7, 128
#: The events of a thread that has just started another, by ``fork``, ``vfork`` or ``clone``.
EVENTS_OF_NEW_THREADS = (1, 2, 3)
#: The stop signal of a thread whose call has returned.
RETURNED = 0x85
#: Makes ``waitpid`` report threads as well as processes.
WAIT_ALL = 0x40000000

_FAMILIES: set[table.Family] = {
    *("open", "write", "clone", "map", "resize", "chmod", "flush", "syncfs", "sync"),
    *("rename", "link", "symlink", "mknod", "mkdir", "delete", "submit"),
}
#: These calls can make a mapping of a file writable.
_PROTECTING = (
    table.Syscall("mprotect", "map", 10, 226, ()),
    table.Syscall("pkey_mprotect", "map", 329, 288, ()),
)
#: The calls that stop for the tracer, by number.
_STOPPED = {
    number: syscall
    for number, syscall in (table.all_except(()) | table.on_request()).items()
    if syscall.family in _FAMILIES or syscall.name == "msync"
}
_STOPPED |= {getattr(call, platform.machine()): call for call in _PROTECTING if _STOPPED}

_GET_EVENT_MESSAGE, _SEIZE, _GET_SYSCALL_INFO = 0x4201, 0x4206, 0x420E
_MARK_RETURNS, _FOLLOW_FORK, _FOLLOW_VFORK, _FOLLOW_CLONE = 0x1, 0x2, 0x4, 0x8
_TAKE_SECCOMP_STOPS, _KILL_ON_TRACER_EXIT = 0x80, 0x100000
_FOLLOW_CHILDREN = _FOLLOW_FORK | _FOLLOW_VFORK | _FOLLOW_CLONE
_OPTIONS = _MARK_RETURNS | _FOLLOW_CHILDREN | _TAKE_SECCOMP_STOPS | _KILL_ON_TRACER_EXIT
_PR_SET_DUMPABLE = 4
_EVENT_SHIFT = 16
#: ``struct ptrace_syscall_info`` before a call (its number and arguments) and after it (its result).
_ENTRY, _EXIT = struct.Struct("=24xQ6Q8x"), struct.Struct("=24xq")


def _refuse(cause: str) -> NoReturn:
    raise UntestableError(
        f"System calls cannot be recorded here ({cause}).",
        "The model engine needs Linux 5.3 or later on x86-64 or arm64, and permission to ptrace "
        "its own children: kernel.yama.ptrace_scope below 2, no debugger attached, and in a "
        "container that forbids it, --cap-add SYS_PTRACE.",
    )


def check_platform() -> None:
    """Raise ``UntestableError`` unless the table has this system's call numbers."""
    if not _STOPPED:
        _refuse(f"{platform.system()} on {platform.machine()}")


def become_traceable() -> None:
    """Let this process's children be traced, which the kernel forbids after a change of user."""
    set_process_option(_PR_SET_DUMPABLE, 1)


def seize(pid: int) -> None:
    """Become the tracer of a child, and of all the threads and processes that it starts."""
    _request(_SEIZE, pid, 0, _OPTIONS)


def install_filter() -> None:
    """Make this process's file calls stop for its tracer from now on."""
    conditions = {number: _condition(syscall) for number, syscall in _STOPPED.items()}
    try:
        seccomp.install(seccomp.Stop.FOR_TRACER, conditions)
    except OSError as error:
        _refuse(f"seccomp: {error.strerror}")


def _condition(syscall: table.Syscall) -> Condition | None:
    """Spare the harmless forms of the calls that a Python import makes by the thousand."""
    if syscall.flags_argument is not None:
        return Condition(syscall.flags_argument, Match.HAS_ANY_BIT, (CHANGING_OPEN,))
    if syscall.name == "mmap":
        return Condition(argument=3, match=Match.HAS_ANY_BIT, values=(mmap.MAP_SHARED,))
    if syscall.name.endswith("mprotect"):
        return Condition(argument=2, match=Match.HAS_ANY_BIT, values=(mmap.PROT_WRITE,))
    if syscall.name == "ioctl":
        return Condition(argument=1, match=Match.EQUALS, values=(FICLONE, FICLONERANGE))
    return None


def stop_event(wait_status: int) -> int:
    """Return the ptrace event in a stopped thread's wait status. Zero means an ordinary signal."""
    return wait_status >> _EVENT_SHIFT


def new_thread(thread_id: int) -> int:
    """Return the id of the thread or process that a stopped thread has just started."""
    message = ctypes.c_ulong()
    _request(_GET_EVENT_MESSAGE, thread_id, 0, ctypes.addressof(message))
    return message.value


def resume(thread_id: int, how: int = CONTINUE, signal_number: int = 0) -> None:
    """Let a stopped thread go on, and deliver a signal to it if one is given."""
    _request(how, thread_id, 0, signal_number)


def stopped_call(
    thread_id: int, calls: Mapping[int, table.Syscall] = _STOPPED
) -> StoppedCall | None:
    """Return the call that a thread is about to make.

    Return ``None`` if the stop came from a seccomp filter that the traced program installed itself.
    """
    number, *arguments = _ENTRY.unpack(_syscall_info(thread_id))
    syscall = calls.get(number)
    return StoppedCall(thread_id, syscall, tuple(arguments)) if syscall else None


def result(thread_id: int) -> int:
    """Return the result of the call that a thread has just made: a negated errno if it failed."""
    return int(_EXIT.unpack_from(_syscall_info(thread_id))[0])


def _syscall_info(thread_id: int) -> bytes:
    buffer = ctypes.create_string_buffer(_ENTRY.size)
    _request(_GET_SYSCALL_INFO, thread_id, _ENTRY.size, ctypes.addressof(buffer))
    return buffer.raw


def _request(request: int, thread_id: int, address: int, data: int) -> None:
    """Make a ptrace request. Raises ``ProcessLookupError`` if the thread has been killed."""
    try:
        checked(LIBC.ptrace(*map(ctypes.c_long, (request, thread_id, address, data))))
    except ProcessLookupError:
        raise
    except OSError as error:
        _refuse(f"ptrace: {error.strerror}")
