"""Keeps a second writer out of a checkpoint directory. Readers take no lock.

The lock is an ``flock``, so the kernel releases it when its process dies.
"""

import errno
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from durabench.checkpoint.files import make_directories

#: How long to wait for the lock. A killed process keeps its locks until its memory has been freed.
_PATIENCE_S = 1.0
_POLL_S = 0.02

_changing = threading.RLock()
_held: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()


def second_writer(place: Path, evidence: str) -> OSError:
    """Return the error that refuses a save because of another writer."""
    advice = "Stop one of the two writers, or give each a place of its own"
    return OSError(errno.EBUSY, f"Another writer {evidence}. {advice}", str(place))


class WriterLock:
    """One writer's lock. It is held from the first save until ``release`` or garbage collection.

    Within one process, a new writer takes the lock over from an idle one, which is refused from
    then on. So a job can make a new saver without having to drop every reference to the old one.
    """

    def __init__(self, place: Path, *, beside: bool = False) -> None:
        """Lock the directory ``place`` itself or, with ``beside``, a hidden file next to that name."""
        self._place = place
        self._path = place.with_name(f".{place.name}.lock") if beside else place
        self._beside = beside
        self._descriptor: int | None = None
        self._saving = threading.RLock()
        self._superseded = False

    @contextmanager
    def writing(self) -> Iterator[bool]:
        """Hold the lock for one save, and yield whether it was only just acquired.

        If it was, another writer may have changed the directory since this one last saved.
        """
        with self._saving:
            if self._superseded:
                raise second_writer(self._place, "in this process has taken over")
            # The directory may have been moved away or deleted since the last save.
            fresh = not self._covers(self._path)
            if fresh:
                self.release()
                self._acquire()
            yield fresh

    def release(self) -> None:
        with self._saving, _changing:
            descriptor, self._descriptor = self._descriptor, None
            _held.discard(self)
            if descriptor is not None:
                _close(descriptor)

    def __del__(self) -> None:
        # While the interpreter exits, this module's globals may already be gone.
        with suppress(Exception):
            self.release()

    def _acquire(self) -> None:
        make_directories(self._path.parent if self._beside else self._path)
        deadline_s = time.monotonic() + _PATIENCE_S
        while not self._try():
            if time.monotonic() > deadline_s:
                raise second_writer(self._place, "is saving here")
            time.sleep(_POLL_S)

    def _try(self) -> bool:
        """Take the lock from an idle writer in this process, or else from the kernel, without waiting."""
        flags = os.O_RDWR | os.O_CREAT if self._beside else os.O_RDONLY | os.O_DIRECTORY
        with _changing:
            for other in list(_held):
                if other._covers(self._path) and other._saving.acquire(blocking=False):
                    self._descriptor, other._descriptor = other._descriptor, None
                    other._superseded = True
                    other._saving.release()
                    _held.add(self)
                    return True
            descriptor = os.open(self._path, flags, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            except OSError:
                pass  # This mount has no locks. Saving without one is better than not saving.
            self._descriptor = descriptor
            _held.add(self)
            return True

    def _covers(self, path: Path) -> bool:
        """Return whether this lock is held on the file that is now at ``path``."""
        if self._descriptor is None:
            return False
        try:
            return os.path.samestat(os.fstat(self._descriptor), path.stat())
        except OSError:
            return False


def _close(descriptor: int) -> None:
    # A child that has only just been forked still shares the lock, so closing alone may not drop it.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    with suppress(OSError):
        os.close(descriptor)


def _after_fork() -> None:
    """Close the locks in a forked child.

    A data loader's worker can outlive a killed job, and must not keep the job's lock.
    """
    _changing.release()
    for lock in list(_held):
        descriptor, lock._descriptor = lock._descriptor, None
        lock._saving = threading.RLock()
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
    _held.clear()


os.register_at_fork(
    before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_after_fork
)
