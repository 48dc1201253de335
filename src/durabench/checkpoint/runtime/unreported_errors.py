"""Failures of background work that nobody has been told of.

A job whose last checkpoint was lost must not look like a success, so any that are left at exit are
printed, and the status is 1. They outlive a saver that was dropped without being closed.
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
_LAST_OF_ALL = -1000

_errors: dict[int, BaseException] = {}


def note(error: BaseException) -> None:
    _errors[id(error)] = error


def heard(error: BaseException) -> None:
    _errors.pop(id(error), None)


class TrackedFuture(Future[_T]):
    """Is running from the start. Its error counts as heard once ``result`` has raised it."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        _watch_process(os.getpid())

    def result(self, timeout: float | None = None) -> _T:
        if (error := self.exception(timeout)) is not None:
            heard(error)
        return super().result()


def _tell() -> bool:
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
        _tell()


@cache
def _watch_process(pid: int) -> None:
    """A child that ``multiprocessing`` forked runs no exit handlers but that module's own."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _at_end_of_child, exitpriority=_LAST_OF_ALL)


def _at_end_of_child() -> None:
    for thread in threading.enumerate():
        if thread.name == WRITER_THREAD:
            thread.join()
    if _tell():
        raise SystemExit(1)


os.register_at_fork(after_in_child=_errors.clear)
atexit.register(_at_exit)
