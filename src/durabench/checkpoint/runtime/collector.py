"""Keeping the garbage collector out of work that makes many objects and no garbage.

Tens of thousands of new objects set off full collections, each of which walks all that torch has
imported. With many small tensors, that takes a third of a load.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausers: set[int] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Does nothing if it is off already, whether by the user's choice or for another thread."""
    if not gc.isenabled():
        yield
        return
    thread = threading.get_ident()
    try:
        _pausers.add(thread)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausers.discard(thread)


def _after_fork() -> None:
    """The child lacks the thread that would have ended the pause."""
    if _pausers:
        gc.enable()
        _pausers.clear()


os.register_at_fork(after_in_child=_after_fork)
