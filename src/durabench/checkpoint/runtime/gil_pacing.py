"""Lets a background save share the GIL with the training loop.

Copies, writes and the CRCs of large tensors run without the GIL. What is left is a few microseconds
of Python for each tensor, which adds up when there are tens of thousands. While the training thread
is running, that work is done in short turns, with a long rest after each.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from zlib_ng.zlib_ng import crc32

_T = TypeVar("_T")

_TURN_S = 0.0005
#: A rest lasts this many turns, so the save holds the GIL for a tenth of the time.
_REST_PER_TURN = 9
#: This is long enough for a thread that is waiting for the GIL to wake and take it.
_HANDOVER_S = 0.00002
#: ``crc32`` releases the GIL for any input longer than this.
_SLICE_BYTES = 5 << 10
_SMALL_BYTES = 2 << 20


class GilPacer:
    """Makes the writer thread rest between short turns while the training thread is busy.

    Create it on the training thread, and use it on the writer thread.
    """

    def __init__(self) -> None:
        clock_of = getattr(time, "pthread_getcpuclockid", None)
        self._clock: int | None = clock_of(threading.get_ident()) if clock_of else None
        self._caller_cpu_s = 0.0
        self._contended = True
        self._began_s = 0.0

    def give_way(self) -> None:
        """Let the training thread run first. It is still inside ``save`` when the writer starts."""
        time.sleep(_TURN_S)

    def paced(self, items: Iterable[_T]) -> Iterator[_T]:
        """Yield the items, and rest whenever the loop over them has run for a whole turn."""
        self._began_s = time.perf_counter()
        for item in items:
            yield item
            if time.perf_counter() - self._began_s > _TURN_S:
                self._rest()

    def crc32(self, data: memoryview, crc: int) -> int:
        # A loop of pure Python keeps the GIL for 5 ms once it has it. Waiting that long after each
        # of 30,000 small tensors would take minutes, so their CRCs are computed in slices that are
        # too short to release the GIL.
        if self._contended and len(data) <= _SMALL_BYTES:
            for start in range(0, len(data), _SLICE_BYTES):
                crc = crc32(data[start : start + _SLICE_BYTES], crc)
            return crc
        before_s = time.perf_counter()
        crc = crc32(data, crc)
        # That call ran without the GIL, so its time does not count towards the turn.
        self._began_s += time.perf_counter() - before_s
        return crc

    def _rest(self) -> None:
        until_s = time.perf_counter() + _TURN_S * _REST_PER_TURN
        time.sleep(_HANDOVER_S)
        self._contended = self._caller_ran()
        if self._contended and (left_s := until_s - time.perf_counter()) > 0:
            time.sleep(left_s)
        self._began_s = time.perf_counter()

    def _caller_ran(self) -> bool:
        """Return whether the training thread has used any CPU time since the last check."""
        if self._clock is None:
            return True
        before_s = self._caller_cpu_s
        with suppress(OSError):  # The thread has ended.
            self._caller_cpu_s = time.clock_gettime(self._clock)
        return self._caller_cpu_s > before_s
