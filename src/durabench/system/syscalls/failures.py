"""Runs a function under ptrace, and lists its calls on a directory that failed.

An exception often does not say which call raised it, and the interceptor never sees a call's result.
"""

import os
import platform
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from durabench.system.processes.children import call_forked
from durabench.system.syscalls import ptrace, seccomp, table
from durabench.system.syscalls.arguments import open_flags, write_target
from durabench.system.syscalls.stopped import StoppedCall

_ON_A_DESCRIPTOR = (table.Operand(0, None),)
#: A mount may refuse these too, though no engine needs to stop them.
_MORE = (
    table.Syscall("lseek", "seek", 8, 62, _ON_A_DESCRIPTOR),
    table.Syscall("flock", "lock", 73, 32, _ON_A_DESCRIPTOR),
    table.Syscall("fcntl", "lock", 72, 25, _ON_A_DESCRIPTOR),
    table.Syscall("utimensat", "times", 280, 88, (table.Operand(0, 1),)),
)
_USUAL = table.all_except({"clone", "map", "sigaction", "sync", "flush_range"})
_STOPPED = _USUAL | {getattr(call, platform.machine()): call for call in _MORE if _USUAL}
#: It stands for an ``lseek`` that only asks for the position, as Python does for each file it opens.
TELL = "tell"


@dataclass(frozen=True)
class FailedCall:
    """A call that returned an error."""

    #: What it was to do, by the names of ``storage.abilities``, or else the system call's own name.
    name: str
    error_number: int


def failed_calls(run: Callable[[], object], directory: Path, timeout_s: float) -> list[FailedCall]:
    """Call ``run`` in a child, which may fail. Raises ``UntestableError`` if it cannot be traced."""
    ptrace.check_platform()
    # The tracer waits for any child at all, so it must be a process that has no other children.
    return call_forked(lambda: _trace(run, directory.resolve()), timeout_s)


def _trace(run: Callable[[], object], directory: Path) -> list[FailedCall]:
    ptrace.become_traceable()
    seized, tell_seized = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.read(seized, 1)
            seccomp.install(seccomp.Stop.FOR_TRACER, dict.fromkeys(_STOPPED))
            run()
        finally:
            os._exit(0)
    ptrace.seize(pid)
    os.write(tell_seized, b".")
    failed: list[FailedCall] = []
    running: dict[int, str] = {}
    while True:
        thread_id, status = os.waitpid(-1, ptrace.WAIT_ALL)
        if not os.WIFSTOPPED(status):
            if thread_id == pid:
                return failed
            continue
        # A stopped thread may be killed at any time.
        with suppress(ProcessLookupError):
            failed += _handle(thread_id, status, directory, running)


def _handle(
    thread_id: int, status: int, directory: Path, running: dict[int, str]
) -> list[FailedCall]:
    """Resume a stopped thread, and return its call if that has just failed.

    ``running`` holds the name of each call that has begun and not yet returned, by thread.
    """
    event, signal_number = ptrace.stop_event(status), os.WSTOPSIG(status)
    if signal_number == ptrace.RETURNED:
        result, name = ptrace.result(thread_id), running.pop(thread_id)
        ptrace.resume(thread_id)
        return [FailedCall(name, -result)] if result < 0 else []
    call = ptrace.stopped_call(thread_id, _STOPPED) if event == ptrace.EVENT_SECCOMP else None
    if call and (name := _name_if_under(call, directory) or ""):
        running[thread_id] = name
        ptrace.resume(thread_id, ptrace.UNTIL_RETURN)
    else:
        delivers = not event and signal_number != signal.SIGSTOP
        ptrace.resume(thread_id, ptrace.CONTINUE, signal_number if delivers else 0)
    return []


def _name_if_under(call: StoppedCall, directory: Path) -> str | None:
    with suppress(OSError):
        paths = [Path(call.path(operand)).resolve() for operand in call.syscall.operands]
        if all(path.is_relative_to(directory) for path in paths):
            return _name_of(call, paths[0])
    return None


def _name_of(call: StoppedCall, path: Path) -> str:
    match call.syscall.family:
        case "open":
            return _name_of_open(open_flags(call), path)
        case "write":
            size_bytes = os.stat(call.first_path()).st_size
            at_end = write_target(call, size_bytes).offset_bytes == size_bytes
            if not at_end or call.name.startswith("pwrite"):
                return "seek"
            return "append" if size_bytes else "write"
        case "seek":
            _, offset, whence, *_ = call.arguments
            if call.position_and_flags()[1] & os.O_APPEND:
                return "append"
            return TELL if not offset and whence == os.SEEK_CUR else "seek"
        case "resize":
            return {"ftruncate": "truncate", "truncate": "truncate by name"}.get(
                call.name, call.name
            )
        case "flush":
            return "dirsync" if path.is_dir() else "fsync"
        case "rename":
            return "folder rename" if path.is_dir() else "rename"
        case "chmod" if "xattr" not in call.name:
            return "chmod"
        case "link" | "symlink" | "lock":
            return call.syscall.family
    return call.name


def _name_of_open(flags: int, path: Path) -> str:
    if flags & os.O_DIRECT:
        return "direct"
    if flags & os.O_APPEND:
        return "append"
    if flags & (os.O_WRONLY | os.O_RDWR) and path.is_file():
        return "overwrite" if flags & os.O_TRUNC else "seek"
    return "open"
