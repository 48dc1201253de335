"""Keeps a second writer out of a checkpoint directory. Readers take no lock.

The lock is an ``flock``, so the kernel releases it when its process dies. On a network mount it
reaches only the processes that use the same mount, so there the writer also holds an owner file.
"""

import atexit
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from durabench.checkpoint.io import filesystems
from durabench.checkpoint.io.directories import make_directories
from durabench.checkpoint.io.owner_file import OwnerFile, second_writer

#: How long to wait for the lock. A killed process keeps its locks until its memory has been freed.
_PATIENCE_S = 1.0
_POLL_S = 0.02

_changing = threading.RLock()
_held: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()
#: The checkpoints that each place held when this process last resumed from it.
_resumed_from: dict[Path, Sequence[object]] = {}
#: The name of the file that this process last loaded from each directory.
_last_loaded: dict[Path, str] = {}


def note_load(path: str) -> None:
    """Remember a load, since a job may resume from a saver's newest file without its ``restore``."""
    loaded = Path(path).absolute()
    _last_loaded[loaded.parent] = loaded.name


class WriterLock:
    """One writer's lock. It is held from the first save until ``release`` or garbage collection.

    Within one process, a new writer takes the lock over from an idle one, which is refused from
    then on. So a job can make a new saver without having to drop every reference to the old one.
    """

    def __init__(self, place: Path, *, beside: bool = False, needs_rename: bool = True) -> None:
        """Lock the directory ``place`` itself or, with ``beside``, a hidden file next to that name.

        A writer that ``needs_rename`` is refused a mount that has none.
        """
        self._place = place
        self._path = place.with_name(f".{place.name}.lock") if beside else place
        self._directory = place.parent if beside else place
        self._beside = beside
        self._needs_rename = needs_rename
        self._owner: OwnerFile | None = None
        self._descriptor: int | None = None
        self._saving = threading.RLock()
        self._superseded = False

    @property
    def on_network_mount(self) -> bool:
        """Whether the place is on a network mount. It is known once the lock has been acquired."""
        return self._owner is not None

    def note_resume(self, checkpoints: Sequence[object]) -> None:
        """Remember that this process resumes from the place, which holds these checkpoints now."""
        _resumed_from[self._place] = checkpoints

    @contextmanager
    def writing(self, checkpoints: Callable[[], Sequence[object]] = list) -> Iterator[bool]:
        """Hold the lock for one save, and yield whether it was only just acquired.

        If it was, another writer may have changed the directory since this one last saved.
        ``checkpoints`` returns those that this writer may come to delete, as for ``note_resume``.
        """
        with self._saving:
            if self._superseded:
                raise second_writer(self._place, "in this process has taken over")
            # The directory may have been moved away or deleted since the last save.
            fresh = not self._covers(self._path)
            if fresh:
                self._unlock()
                self._acquire()
            try:
                claimed = self._claim(checkpoints, fresh)
            except BaseException:
                self._unlock()
                raise
            yield fresh or claimed

    def confirm(self) -> None:
        """Raise if a writer on another client has taken over. Call it before publishing or deleting."""
        if self._owner:
            self._owner.confirm()

    def release(self) -> None:
        with self._saving:
            owner, self._owner = self._owner, None
            try:
                if owner:
                    owner.release()
            finally:
                self._unlock()

    def _claim(self, checkpoints: Callable[[], Sequence[object]], fresh: bool) -> bool:
        """Hold the owner file if the mount needs one, and return whether it was only just claimed."""

        def has_resumed() -> bool:
            present = checkpoints()
            if not present or present == _resumed_from.get(self._place):
                return True
            return present[-1] == _last_loaded.get(self._place)

        if fresh and not self._owner and not filesystems.is_local(self._directory):
            name = f".{self._place.name}.owner" if self._beside else ".durabench_owner"
            self._owner = OwnerFile(self._directory / name, self._place, self._needs_rename)
        return self._owner is not None and self._owner.hold(has_resumed, _PATIENCE_S)

    def _unlock(self) -> None:
        with _changing:
            descriptor, self._descriptor = self._descriptor, None
            _held.discard(self)
            if descriptor is not None:
                _close(descriptor)

    def __del__(self) -> None:
        # While the interpreter exits, this module's globals may already be gone.
        with suppress(Exception):
            self.release()

    def _acquire(self) -> None:
        make_directories(self._directory)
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
                    other._superseded, other._owner = True, None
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


@atexit.register
def _release_owner_files() -> None:
    """Mark the owner files as closed, which the kernel will not do and ``__del__`` comes too late for."""
    for lock in list(_held):
        # A daemon thread may be in the middle of a save, and the exit must not wait for it.
        if lock.on_network_mount and lock._saving.acquire(blocking=False):
            try:
                lock.release()
            finally:
                lock._saving.release()


def _after_fork() -> None:
    """Close the locks in a forked child.

    A data loader's worker can outlive a killed job, and must not keep the job's lock.
    """
    _changing.release()
    for lock in list(_held):
        descriptor, lock._descriptor = lock._descriptor, None
        lock._saving, lock._owner = threading.RLock(), None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
    _held.clear()


os.register_at_fork(
    before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_after_fork
)
