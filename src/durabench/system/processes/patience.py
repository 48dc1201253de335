"""A time limit that counts only the time which the machine gave to the code under test.

Code that has hung either sleeps or spins, and both of those count in full. Code on a busy machine
waits for a core or for the disk, and that does not count. The states of its threads tell them apart.
"""

import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from durabench.system.linux.kernel_files import text_or_empty

#: Signs of life restart a time limit, so a writer that never ends is given only this many limits.
MOST_TIMEOUTS = 10
#: Even waiting has a bound. It may add this many limits to the wait, and at least this many seconds.
_EXTRA_LIMITS, _LEAST_EXTRA_S = 4, 10.0
#: A look reads all of ``/proc``, so an ordinary wait ends before the first one is due.
_LOOKS_PER_LIMIT, _LEAST_INTERVAL_S = 20, 0.05
#: A look that comes later than this shows that the watcher did not run either, as in a paused job.
_LATE_S = 1.0
#: The states of a thread that is ready to run, or that waits for a disk.
_WANTING = ("R", "D")
_BRIEF_LOOKS = 6


def longest_wait_s(limit_s: float) -> float:
    """Return how long a wait under this limit may last, however busy the machine is."""
    return limit_s + max(_EXTRA_LIMITS * limit_s, _LEAST_EXTRA_S)


class Patience:
    """Decides when some processes, with all their descendants, have had enough time."""

    def __init__(self, pids: Collection[int], limit_s: float) -> None:
        self._pids = pids
        self._limit_s = limit_s
        self._interval_s = max(limit_s / _LOOKS_PER_LIMIT, _LEAST_INTERVAL_S)
        self.renew()

    def renew(self) -> None:
        """Start the limit again, after a sign of life."""
        self._began_s = self._looked_s = time.monotonic()
        self._given_s = 0.0
        self._used_s: float | None = None

    @property
    def held_up(self) -> bool:
        """After ``spent``: whether the wait was ended before the processes had got their time."""
        return self._given_s < self._limit_s

    def spent(self) -> bool:
        """Return whether the wait should end. Call it several times a second."""
        now_s = time.monotonic()
        if now_s - self._looked_s >= self._interval_s:
            passed_s = min(now_s - self._looked_s, self._interval_s + _LATE_S)
            wanting, used_s = _look(self._pids)
            if wanting:
                earlier_s = used_s if self._used_s is None else self._used_s
                passed_s = min(passed_s, max(used_s - earlier_s, 0))
            self._given_s += passed_s
            self._looked_s, self._used_s = now_s, used_s
        return not self.held_up or now_s - self._began_s > longest_wait_s(self._limit_s)


def is_held_up(pid: int) -> bool:
    """Watch a process and its descendants briefly, and return whether they mostly wait for their turn."""
    began_s, (_, earlier_s) = time.monotonic(), _look([pid])
    looks = []
    for _ in range(_BRIEF_LOOKS):
        time.sleep(_LEAST_INTERVAL_S)
        looks.append(_look([pid]))
    mostly_wanting = 2 * sum(wanting for wanting, _ in looks) > _BRIEF_LOOKS
    _, used_s = looks[-1]
    return mostly_wanting and 2 * (used_s - earlier_s) < time.monotonic() - began_s


def _look(pids: Collection[int]) -> tuple[bool, float]:
    """Return whether any thread wants a core or a disk, and the processor time used so far."""
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    wanting, used_s = False, 0.0
    for process in processes:
        with suppress(psutil.Error):
            times = process.cpu_times()
            used_s += times.user + times.system + times.children_user + times.children_system
            states = (_state(process.pid, thread.id) for thread in process.threads())
            wanting = wanting or any(state in _WANTING for state in states)
    return wanting, used_s


def _state(pid: int, thread_id: int) -> str:
    # The state follows the thread's name, which is in brackets and may itself hold any character.
    return text_or_empty(f"/proc/{pid}/task/{thread_id}/stat").rpartition(") ")[2][:1]
