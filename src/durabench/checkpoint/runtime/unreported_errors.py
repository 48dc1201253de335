"""Tracks the errors of background saves that have not been raised to the caller.

A job whose last checkpoint was lost must not look like a success. So any errors that are still
unreported at exit are printed, and the exit status becomes 1. They are kept here, and not in the
saver, so that they outlive a saver that was dropped without being closed.
"""

import atexit
import ctypes
import multiprocessing.util
import os
import sys
import threading
import traceback
from concurrent.futures import Future
from functools import cache
from typing import TypeVar

from durabench.checkpoint.runtime.libc import LIBC

_T = TypeVar("_T")

WRITER_THREAD = "durabench-saver"
#: ``multiprocessing`` runs finalizers from the highest priority down, so this one runs last.
_LAST_OF_ALL = -1000

_errors: dict[int, BaseException] = {}


def add(error: BaseException) -> None:
    """Record an error that the caller has not seen yet."""
    _errors[id(error)] = error


def mark_reported(error: BaseException) -> None:
    """Forget an error, because it is being raised to the caller."""
    _errors.pop(id(error), None)


class TrackedFuture(Future[_T]):
    """A future whose error counts as reported once ``result`` has raised it.

    It is running from the start, so it cannot be cancelled.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        _watch_process(os.getpid())

    def result(self, timeout: float | None = None) -> _T:
        if (error := self.exception(timeout)) is not None:
            mark_reported(error)
        return super().result()


def _print_errors() -> bool:
    """Print the unreported errors, and return whether there were any."""
    errors = list(_errors.values())
    _errors.clear()
    for error in errors:
        print("durabench: a background save failed, and nothing waited for it:", file=sys.stderr)
        traceback.print_exception(error)
    return bool(errors)


def _at_exit() -> None:
    if _errors:
        # Python ignores what an exit handler raises, and os._exit would skip the other handlers and
        # leave files unflushed. The C library's handlers run after all that, and can set the status.
        LIBC["__cxa_atexit"](LIBC["_exit"], ctypes.c_void_p(1), None)
        _print_errors()


@cache
def _watch_process(pid: int) -> None:
    """Add the check at exit to a child of ``multiprocessing``, which skips ``atexit`` handlers."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _at_end_of_child, exitpriority=_LAST_OF_ALL)


def _at_end_of_child() -> None:
    for thread in threading.enumerate():
        if thread.name == WRITER_THREAD:
            thread.join()
    if _print_errors():
        raise SystemExit(1)


os.register_at_fork(after_in_child=_errors.clear)
atexit.register(_at_exit)
