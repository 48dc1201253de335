"""Names a process, so that another process on the same host can tell later whether it still runs.

On a local disk a file lock tells that. A network mount may have no locks, or may keep them apart
for each mount, so there a writer puts its identity in what it writes.
"""

import hashlib
import os
import socket
from pathlib import Path
from typing import NamedTuple, Self

#: In /proc/PID/stat, the places of these fields among those that follow the command's name.
_STATE_FIELD, _START_FIELD = 0, 19
_ENDED_STATES = (b"Z", b"X")


class ProcessIdentity(NamedTuple):
    """One process. With its start time, a reused process id is not mistaken for it."""

    #: A digest that is equal for the processes that can see each other.
    scope: str
    pid: int
    start_ticks: int

    @classmethod
    def current(cls) -> Self:
        # In a container, /proc may number processes in another way than getpid does.
        pid = int(os.readlink("/proc/self")) if _has_proc() else os.getpid()
        return cls(_scope(), pid, _start_ticks(pid) or 0)

    def is_running(self) -> bool | None:
        """Return ``None`` if that cannot be seen from here, as for a process on another host."""
        if self.scope != _scope():
            return None
        return _start_ticks(self.pid) == self.start_ticks


def _has_proc() -> bool:
    return os.path.exists("/proc/self/stat")


def _scope() -> str:
    # The user counts too, because /proc can be set to hide the processes of other users.
    parts: list[object] = [socket.gethostname(), os.geteuid()]
    if _has_proc():
        boot = Path("/proc/sys/kernel/random/boot_id")
        parts += [os.stat("/proc/self").st_dev, boot.read_bytes() if boot.exists() else None]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _start_ticks(pid: int) -> int | None:
    """Return when the process started, 0 if the system does not say, or ``None`` if it has ended."""
    try:
        if not _has_proc():
            os.kill(pid, 0)
            return 0
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if fields[_STATE_FIELD] in _ENDED_STATES else int(fields[_START_FIELD])
