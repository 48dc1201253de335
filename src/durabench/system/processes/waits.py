"""What a process does while it waits for a child: it shows progress, and it watches a deadline.

Neither can be left to a thread, which is unsafe in a process that forks, or to a timer signal, which
could strike in the middle of a clean-up. So every wait calls ``tick`` a few times a second, and so does
any long computation.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

#: No wait goes on for longer than this without a tick.
TICK_S = 0.25

_listeners: list[Callable[[], None]] = []
# A child has neither the display nor the deadline of its parent.
os.register_at_fork(after_in_child=_listeners.clear)


class OutOfTime(BaseException):
    """A deadline has passed. Like Ctrl-C, it is no error of the code that it interrupts."""


def tick() -> None:
    """Call each listener. This raises ``OutOfTime`` if a deadline has passed."""
    for listener in _listeners:
        listener()


@contextmanager
def on_each_tick(listener: Callable[[], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def deadline(at_s: float) -> Iterator[None]:
    """Raise ``OutOfTime`` from the first tick after this time on the monotonic clock.

    It is raised only once, so that the clean-up which follows can wait as it needs to. It is held back
    wherever Ctrl-C is.
    """
    raised = False

    def check() -> None:
        nonlocal raised
        if raised or time.monotonic() < at_s:
            return
        if signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
            raised = True
            raise OutOfTime

    with on_each_tick(check):
        yield
