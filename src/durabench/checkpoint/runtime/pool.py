"""A pool of threads that lasts for one block of code.

No thread outlives a save, so a process can safely fork after one. ``ThreadPoolExecutor`` would not
do: it refuses work once the main thread has ended, which is just when a job's last background save
runs.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Self

Task = Callable[[], object]


class ThreadPool:
    """Runs tasks on up to ``size`` threads, or on the caller's own if ``size`` is zero.

    When the block ends, no task is running. After the first error no further task starts, and
    ``submit`` or the end of the block raises that error.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._tasks: SimpleQueue[tuple[Task, Task | None] | None] = SimpleQueue()
        self._threads: list[tuple[threading.Thread, threading.Event]] = []
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def submit(self, task: Task, always: Task | None = None) -> None:
        """Queue a task. ``always`` runs after it, whether the task worked, failed or was skipped."""
        if self._error:
            raise self._error
        if len(self._threads) < self._size:
            self._grow()
        if self._threads:
            self._tasks.put((task, always))
        else:
            self._run(task, always)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._error = self._error or error
        for _ in self._threads:
            self._tasks.put(None)
        while self._threads:
            # Tasks use descriptors and memory that the caller is about to free, so not even Ctrl-C
            # may end this wait. It waits on an event first, because an interrupted ``join`` cannot
            # be repeated.
            try:
                thread, ended = self._threads[-1]
                if thread.ident is not None:
                    ended.wait()
                    thread.join()
                self._threads.pop()
            except BaseException as interruption:
                self._error = interruption
        if self._error and self._error is not error:
            raise self._error

    def _grow(self) -> None:
        ended = threading.Event()
        thread = threading.Thread(target=self._work, args=(ended,), name="durabench", daemon=True)
        self._threads.append((thread, ended))
        try:
            thread.start()
        except RuntimeError:
            # The interpreter is exiting, or the process can have no more threads. Go on with fewer.
            self._threads.pop()
            self._size = len(self._threads)

    def _work(self, ended: threading.Event) -> None:
        try:
            while work := self._tasks.get():
                self._run(*work)
        finally:
            ended.set()

    def _run(self, task: Task, always: Task | None) -> None:
        try:
            if not self._error:
                task()
        except BaseException as error:
            self._error = self._error or error
        if always:
            always()
