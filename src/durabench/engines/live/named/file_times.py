"""Gives files the times that another clock would have given them.

It works while the writer is paused at a call. A file that has just been written gets its new time before
the writer can close or flush it, so the saver never sees the time of a finished file change.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from durabench.records.errors import UntestableError

#: The kernel's clock for file times lags the true time by up to one tick.
_TICK_NS = 10_000_000
#: Some filesystems round a time to two seconds.
_ROUNDING_NS = 2 * 10**9
_TOUCHES, _PAUSE_S = 20, 0.001


class FileTimes:
    """The times of all that lies under one directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._at_start = {(status.st_ino, status.st_mtime_ns) for _, status in self._files()}
        self._looked_ns = time.time_ns()
        #: The time of the newest file in the starting state.
        self.start_ns = max((time_ns for _, time_ns in self._at_start), default=self._looked_ns)

    def set_new_ones(self, time_ns: int) -> None:
        """Give this modification time to all that was written since the last look."""
        since_ns, self._looked_ns = self._looked_ns - _TICK_NS, time.time_ns()
        for path, status in self._files():
            modified_ns, changed_ns = status.st_mtime_ns, status.st_ctime_ns
            # A time that the saver has chosen itself does not come from the clock, and stays.
            by_clock = modified_ns == changed_ns or since_ns <= modified_ns <= changed_ns
            if by_clock and (status.st_ino, modified_ns) not in self._at_start:
                now = _touch(path, time_ns)
                if now and abs(now.st_mtime_ns - time_ns) > _ROUNDING_NS:
                    self._check_times_can_be_set(path, time_ns)

    def touch_those_after(self, time_ns: int) -> None:
        """Make each file that was modified after this time the latest by its change time too.

        No call sets a change time. But setting any other time of a file moves it up to the present.
        """
        files = list(self._files())
        others_ns = max((s.st_ctime_ns for _, s in files if s.st_mtime_ns <= time_ns), default=0)
        behind = [
            (p, s) for p, s in files if s.st_mtime_ns > time_ns and s.st_ctime_ns <= others_ns
        ]
        for _ in range(_TOUCHES):
            touched = ((path, _touch(path, status.st_mtime_ns)) for path, status in behind)
            behind = [(path, now) for path, now in touched if now and now.st_ctime_ns <= others_ns]
            if not behind:
                return
            time.sleep(_PAUSE_S)

    def _check_times_can_be_set(self, path: str, time_ns: int) -> None:
        """Another thread may just have written to the file, so it gets several tries."""
        for _ in range(_TOUCHES):
            now = _touch(path, time_ns)
            if not now or abs(now.st_mtime_ns - time_ns) <= _ROUNDING_NS:
                return
            time.sleep(_PAUSE_S)
        raise UntestableError(
            "The target does not let the time of a file be set.", "Test the saver on a local disk."
        )

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        for parent, folders, names in os.walk(self._directory):
            for name in (*folders, *names):
                with suppress(FileNotFoundError):
                    yield (path := os.path.join(parent, name)), os.lstat(path)


def _touch(path: str, time_ns: int) -> os.stat_result | None:
    """Set the times of a file, and return its new status. It is ``None`` if the file has gone."""
    with suppress(FileNotFoundError):
        os.utime(path, ns=(time_ns, time_ns), follow_symlinks=False)
        return os.lstat(path)
    return None
