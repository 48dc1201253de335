"""Collects what a child prints, through a pseudo-terminal.

Engines need to know in which order a program printed and wrote its files. Most programs buffer what
they print to a pipe, but send each line to a terminal at once.
"""

import os
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from durabench.records.sizes import KIB, MIB

#: A caller that finds a terminal ``overflowed`` gives up on the program.
MOST_OUTPUT_BYTES = 64 * MIB

_READ_BYTES = 64 * KIB
#: Far more than the kernel buffers for one terminal, so a drain still gets all that was waiting.
_MOST_DRAINED_BYTES = MIB


class Terminal:
    """Both ends of a pseudo-terminal, and all that has been read from it."""

    def __init__(self, reading_end: int, writing_end: int) -> None:
        self.reading_end = reading_end
        self.writing_end = writing_end
        self.output = bytearray()

    @property
    def overflowed(self) -> bool:
        return len(self.output) > MOST_OUTPUT_BYTES

    def drain(self) -> bytearray:
        """Add all that has been printed so far to ``output``, and return the new part.

        It never waits, and it returns even if the program prints without pause.
        """
        new = bytearray()
        with suppress(BlockingIOError):
            while len(new) < _MOST_DRAINED_BYTES and (
                data := os.read(self.reading_end, _READ_BYTES)
            ):
                new += data
        self.output += new
        return new


@contextmanager
def raw_terminal() -> Iterator[Terminal]:
    """Open a terminal in raw mode, in which bytes arrive exactly as they were written."""
    reading_end, writing_end = os.openpty()
    try:
        tty.setraw(writing_end)
        os.set_blocking(reading_end, False)
        yield Terminal(reading_end, writing_end)
    finally:
        os.close(reading_end)
        os.close(writing_end)
