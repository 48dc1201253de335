"""Tells a script's training thread whether any other thread or process of the script is at work.

One that waits for a lock, a queue or a pipe is idle. One that runs, sleeps for a set time or is in a
call that changes a file is busy, since it may be in the middle of a save. But one that stays busy and
is never seen saving is a *bystander*, such as a monitor of memory, and is ignored.
"""

import os
import platform
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from durabench.system.syscalls import table

_FILE_CALLS = {str(number): call for number, call in table.all_except({"map", "sigaction"}).items()}
_LOG = re.compile(r"\.(log|txt|csv|jsonl|wandb)$|tfevents")
#: ``nanosleep`` and ``clock_nanosleep``, by processor.
_SLEEP_CALLS = {"x86_64": ("35", "230"), "aarch64": ("101", "115")}.get(platform.machine(), ())
#: A thread that waits for Python's lock looks idle. This is long enough for it to get the lock.
_PAUSE_S = 0.002
#: A busy thread becomes a bystander once it has not been seen saving for this long.
_PATIENCE_S = 1.0
#: No wait is longer than this, even for a thread that saves without a pause.
_LONGEST_WAIT_S = 10.0


class _Task(NamedTuple):
    """One look at a thread."""

    busy: bool
    #: It is in a call that renames a file, or that changes or flushes one in the script's folder.
    saving: bool
    #: The kernel's count of its time on a core. It changes whenever the thread has run.
    scheduled: str


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""


def _look_at(thread_id: int, directory: Path) -> _Task:
    folder = f"/proc/{thread_id}/task/{thread_id}"
    state = _read(f"{folder}/stat").rpartition(") ")[2][:1]
    number, *arguments = _read(f"{folder}/syscall").split() or [""]
    busy, saving = state in ("R", "D", "t") or number in ("running", *_SLEEP_CALLS), False
    if call := _FILE_CALLS.get(number):
        file = ""
        if call.operands and call.operands[0].path is None:
            with suppress(OSError):
                descriptor = int(arguments[call.operands[0].descriptor or 0], 16)
                file = os.readlink(f"{folder}/fd/{descriptor}")
        saving = Path(file).is_relative_to(directory) and not _LOG.search(file)
        saving |= call.family in ("rename", "syncfs", "sync")
        # A loader of data may wait in a write until the training thread reads the next batch.
        busy |= not file.startswith(("pipe:", "socket:"))
    return _Task(busy, saving, _read(f"{folder}/schedstat"))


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

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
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
        """Wait until all but bystanders are idle."""
        began_s = seen_saving_s = time.monotonic()
        earlier: dict[int, _Task] = {}
        while True:
            tasks = self._tasks()
            active = {n for n, task in tasks.items() if task.busy or task != earlier.get(n)}
            if not active or time.monotonic() > began_s + _LONGEST_WAIT_S:
                return
            if any(task.saving for task in tasks.values()):
                seen_saving_s = time.monotonic()
            elif time.monotonic() > seen_saving_s + _PATIENCE_S:
                self._bystanders |= active
                return
            earlier = tasks
            time.sleep(_PAUSE_S)

    def wait_for_processes(self) -> None:
        """Wait as ``wait`` does, but only if there is a child process, which could outlive the script."""
        if _threads_of_children():
            self.wait()

    def _tasks(self) -> dict[int, _Task]:
        # Native threads are left out unless they are saving, since torch's own spin after each use.
        watched = {thread.native_id for thread in threading.enumerate()}
        watched.update(children := _threads_of_children())
        tasks = {}
        for number in {*map(int, os.listdir("/proc/self/task")), *children}:
            if number == threading.get_native_id():
                continue
            task = _look_at(number, self._directory)
            if task.saving:
                self._bystanders.discard(number)
            if task.saving or (number in watched and number not in self._bystanders):
                tasks[number] = task
        return tasks
