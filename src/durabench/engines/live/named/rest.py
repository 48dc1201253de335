"""Tells when a writer has come to rest, which is when it can do no more until a held call goes on."""

import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from durabench.system.linux.kernel_files import text_or_empty
from durabench.system.processes.patience import Patience

#: All threads must be waiting at so many looks in a row, this far apart.
_LOOKS, LOOK_INTERVAL_S = 4, 0.004
#: A thread may make calls for ever, as for a heartbeat, so calls extend a wait only this far.
_MOST_LIMITS = 5


class RestWatch:
    """Watches one process and its descendants.

    They are at rest if every thread waits for something other than a core or the disk. A writer that
    polls may never be, so it counts as resting once it has been given ``limit_s``.
    """

    def __init__(self, pid: int, limit_s: float) -> None:
        self._pid = pid
        self._patience = Patience([pid], limit_s)
        self._whole_patience = Patience([pid], _MOST_LIMITS * limit_s)
        self._quiet_looks = 0
        self._looked_s = time.monotonic()

    def stirred(self) -> None:
        """Note that the writer has made a call, which starts its time again."""
        self._patience.renew()
        self._quiet_looks = 0

    def out_of_time(self) -> bool:
        return self._patience.spent() or self._whole_patience.spent()

    def at_rest(self, held_threads: Collection[int], timers: bool) -> bool:
        """With ``timers``, a thread that will wake by itself is not at rest."""
        if time.monotonic() - self._looked_s >= LOOK_INTERVAL_S:
            quiet = self._all_wait(held_threads, timers)
            self._quiet_looks = self._quiet_looks + 1 if quiet else 0
            self._looked_s = time.monotonic()
        return self._quiet_looks >= _LOOKS or self.out_of_time()

    def _all_wait(self, held_threads: Collection[int], timers: bool) -> bool:
        threads = []
        with suppress(psutil.Error):
            writer = psutil.Process(self._pid)
            for process in (writer, *writer.children(recursive=True)):
                with suppress(psutil.Error):
                    threads += [(process.pid, thread.id) for thread in process.threads()]
        folders = [f"/proc/{pid}/task/{n}" for pid, n in threads if n not in held_threads]
        return all(_waits(folder) and not (timers and _has_timer(folder)) for folder in folders)


def _waits(thread_folder: str) -> bool:
    return text_or_empty(f"{thread_folder}/stat").rpartition(") ")[2][:1] not in ("R", "D")


def _has_timer(thread_folder: str) -> bool:
    """Whether the thread sleeps, or waits for a lock or an event under a time limit."""
    waits_in = text_or_empty(f"{thread_folder}/wchan")
    # After the call's number come its arguments, and the fourth of futex is the time limit.
    limit = text_or_empty(f"{thread_folder}/syscall").split()[4:5]
    return "nanosleep" in waits_in or ("futex" in waits_in and limit not in ([], ["0x0"]))
