"""Tells a script's training thread whether any other thread or process of the script is at work.

One that waits for a lock, a queue or a pipe is idle. One that runs, sleeps for a set time or is in a
call that changes a file is busy, since it may be in the middle of a save.
"""

import os
import platform
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from durabench.system.syscalls import table

_FILE_CALLS = {str(number) for number in table.all_except(())}
#: ``nanosleep`` and ``clock_nanosleep``, by processor.
_SLEEP_CALLS = {"x86_64": ("35", "230"), "aarch64": ("101", "115")}.get(platform.machine(), ())
#: A thread that waits for Python's lock looks idle. This is long enough for it to get the lock.
_PAUSE_S = 0.002
#: A thread that stays busy this long, and never touches a file, is taken for a monitor or the like.
_PATIENCE_S = 1.0


class _Task(NamedTuple):
    """One look at a thread."""

    busy: bool
    in_file_call: bool
    #: The kernel's count of its time on a core. It changes whenever the thread has run.
    scheduled: str


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""


def _look_at(thread_id: int) -> _Task:
    folder = f"/proc/{thread_id}/task/{thread_id}"
    state = _read(f"{folder}/stat").rpartition(") ")[2][:1]
    call = _read(f"{folder}/syscall").partition(" ")[0].strip()
    in_file_call = call in _FILE_CALLS or state == "D"
    busy = in_file_call or state in ("R", "t") or call in ("running", *_SLEEP_CALLS)
    return _Task(busy, in_file_call, _read(f"{folder}/schedstat"))


def _threads_of_children() -> list[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []  # This is far quicker than a search for children.
    found: list[int] = []
    for child in psutil.Process().children(recursive=True):
        with suppress(OSError):
            found += map(int, os.listdir(f"/proc/{child.pid}/task"))
    return found


class Background:
    """The other threads and processes of this one."""

    def __init__(self) -> None:
        #: The threads that outlasted the patience, and have not been seen in a file call since.
        self._bystanders: set[int] = set()

    def seems_busy(self) -> bool:
        """Take one quick look, which may miss a thread that has just been woken."""
        return any(task.busy for task in self._tasks().values())

    def is_idle(self) -> bool:
        """Take two looks, between which no thread may have run."""
        if not (first := self._tasks()):
            return True
        if any(task.busy for task in first.values()):
            return False
        time.sleep(_PAUSE_S)
        return self._tasks() == first

    def wait(self) -> None:
        """Wait until it is idle. The engine's time limit on the script bounds a save that hangs."""
        deadline_s = time.monotonic() + _PATIENCE_S
        earlier: dict[int, _Task] = {}
        while True:
            tasks = self._tasks()
            active = {n for n, task in tasks.items() if task.busy or task != earlier.get(n)}
            if not active:
                return
            if any(task.in_file_call for task in tasks.values()):
                deadline_s = time.monotonic() + _PATIENCE_S
            elif time.monotonic() > deadline_s:
                self._bystanders |= active
                return
            earlier = tasks
            time.sleep(_PAUSE_S)

    def _tasks(self) -> dict[int, _Task]:
        # Native threads are left out unless they touch a file, since torch's own spin after each use.
        watched = {thread.native_id for thread in threading.enumerate()}
        watched.update(children := _threads_of_children())
        tasks = {}
        for number in {*map(int, os.listdir("/proc/self/task")), *children}:
            if number == threading.get_native_id():
                continue
            task = _look_at(number)
            if task.in_file_call:
                self._bystanders.discard(number)
            if task.in_file_call or (number in watched and number not in self._bystanders):
                tasks[number] = task
        return tasks
