"""Pauses the garbage collector during work that makes many objects and no garbage.

Tens of thousands of new objects set off full collections, each of which walks everything that torch
has imported. With many small tensors, that takes a third of a load.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausers: set[int] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the collector off for the block, unless the user or another thread has already done so."""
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
    """Turn the collector back on in a forked child, which lacks the thread that would have done so."""
    if _pausers:
        gc.enable()
        _pausers.clear()


os.register_at_fork(after_in_child=_after_fork)
