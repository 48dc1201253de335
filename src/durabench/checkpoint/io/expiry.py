"""Deletes files when their time to live has passed."""

import heapq
import threading
import time
import warnings
from pathlib import Path


class ExpiryTimer:
    """Deletes each file that it is given after a delay.

    Its thread runs only while a file is waiting, and never keeps the process alive.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[tuple[float, Path]] = []
        self._thread: threading.Thread | None = None

    def delete_after(self, path: Path, delay_s: float) -> None:
        with self._changed:
            heapq.heappush(self._waiting, (time.monotonic() + delay_s, path))
            self._changed.notify()
            if self._thread and self._thread.is_alive():
                return
            self._thread = threading.Thread(target=self._run, name="durabench-expiry", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:
                # The interpreter is exiting. The directory's next writer will delete the file.
                self._thread = None

    def _run(self) -> None:
        while path := self._next_due():
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                warnings.warn(f"An expired model could not be deleted: {error}", stacklevel=1)

    def _next_due(self) -> Path | None:
        with self._changed:
            while self._waiting:
                delay_s = self._waiting[0][0] - time.monotonic()
                if delay_s <= 0:
                    return heapq.heappop(self._waiting)[1]
                self._changed.wait(min(delay_s, threading.TIMEOUT_MAX))
            self._thread = None
            return None
