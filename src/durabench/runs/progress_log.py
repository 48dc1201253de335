"""Shows a run's progress as plain lines, which suit a log."""

import sys
import time
from collections.abc import Callable

from durabench.runs.watcher import Watcher

#: A task that goes on for a while gets a further line this often.
_QUIET_S = 10.0
_MINUTES_FROM_S, _HOURS_FROM_S = 90, 3 * 3600


def rough_time(seconds: float) -> str:
    if seconds >= _HOURS_FROM_S:
        return f"{seconds / 3600:.0f} h"
    return f"{seconds / 60:.0f} min" if seconds >= _MINUTES_FROM_S else f"{max(seconds, 1):.0f} s"


def _to_standard_error(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class ProgressLog(Watcher):
    """Writes a line when a task begins, and another whenever it has been silent for a while."""

    def __init__(
        self, write: Callable[[str], object] = _to_standard_error, quiet_s: float = _QUIET_S
    ) -> None:
        self._write, self._quiet_s = write, quiet_s
        self._stage, self._tasks, self._tasks_begun = "", 0, 0
        self._task = self._part = self._count = ""
        self._began_s = self._shown_s = time.monotonic()
        self._ends_s = 0.0

    def stage(self, title: str, tasks: int) -> None:
        self._stage, self._tasks, self._tasks_begun = title, tasks, 0

    def task(self, title: str) -> None:
        self._task, self._part, self._count = title, "", ""
        self._tasks_begun += 1
        self._began_s = self._shown_s = time.monotonic()
        self._show_task()

    def part(self, title: str) -> None:
        self._part, self._count, self._began_s = title, "", time.monotonic()

    def states(self, done: int, planned: int, unit: str = "states") -> None:
        self._count = f"{done:,} of {planned:,} {unit}"
        self.tick()

    def expect(self, left_s: float) -> None:
        self._ends_s = time.monotonic() + left_s

    def estimated(self, left_s: float, source: str) -> None:
        self._write(
            f"Estimate from {source}: about {rough_time(left_s)} more, or less if a search fails."
        )

    def tick(self) -> None:
        if time.monotonic() - self._shown_s >= self._quiet_s:
            self._shown_s = time.monotonic()
            self._show_status()

    def _status(self) -> list[str]:
        """Return how far the task has come, and how long the whole run still needs."""
        now_s = time.monotonic()
        done = self._count or f"{rough_time(now_s - self._began_s)} so far"
        status = [f"{self._part}: {done}" if self._part else done]
        # An estimate that has run out says nothing true, so it is left out until the next one.
        if self._ends_s > now_s:
            status.append(f"about {rough_time(self._ends_s - now_s)} left")
        return status

    def _show_task(self) -> None:
        self._write(f"{self._stage} {self._tasks_begun}/{self._tasks}: {self._task}")

    def _show_status(self) -> None:
        self._write("  " + ", ".join(self._status()))
