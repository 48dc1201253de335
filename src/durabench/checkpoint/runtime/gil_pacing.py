"""Sharing the GIL with a training loop.

Copies, writes and the CRCs of large tensors run without the GIL. What is left is a few microseconds of
Python for each tensor, which adds up when there are tens of thousands. While the thread that asked
for the save is running, that work is done in short turns with long rests between them.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from zlib_ng.zlib_ng import crc32

_T = TypeVar("_T")

_TURN_S = 0.0005
_REST_PER_TURN = 9
#: Long enough for a thread that is waiting for the GIL to wake and take it.
_GLANCE_S = 0.00002
#: ``crc32`` lets go of the GIL for anything longer.
_SLICE_BYTES = 5 << 10
_SMALL_BYTES = 2 << 20


class GilPacer:
    """Made on the thread to make way for, and used on another."""

    def __init__(self) -> None:
        clock_of = getattr(time, "pthread_getcpuclockid", None)
        self._clock: int | None = clock_of(threading.get_ident()) if clock_of else None
        self._caller_cpu_s = 0.0
        self._contended = True
        self._began_s = 0.0

    def paced(self, items: Iterable[_T]) -> Iterator[_T]:
        self._began_s = time.perf_counter()
        for item in items:
            yield item
            if time.perf_counter() - self._began_s > _TURN_S:
                self._rest()

    def crc32(self, data: memoryview, crc: int) -> int:
        # Once given the GIL, a loop of pure Python keeps it for 5 ms. Paid for each of 30,000 small
        # tensors that is minutes, so they are summed within the turn.
        if self._contended and len(data) <= _SMALL_BYTES:
            for start in range(0, len(data), _SLICE_BYTES):
                crc = crc32(data[start : start + _SLICE_BYTES], crc)
            return crc
        before_s = time.perf_counter()
        crc = crc32(data, crc)
        # That was no part of the turn.
        self._began_s += time.perf_counter() - before_s
        return crc

    def _rest(self) -> None:
        until_s = time.perf_counter() + _TURN_S * _REST_PER_TURN
        time.sleep(_GLANCE_S)
        self._contended = self._caller_ran()
        if self._contended and (left_s := until_s - time.perf_counter()) > 0:
            time.sleep(left_s)
        self._began_s = time.perf_counter()

    def _caller_ran(self) -> bool:
        if self._clock is None:
            return True
        before_s = self._caller_cpu_s
        with suppress(OSError):  # The thread has ended.
            self._caller_cpu_s = time.clock_gettime(self._clock)
        return self._caller_cpu_s > before_s
