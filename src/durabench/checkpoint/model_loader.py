"""Hands a model to other processes through short-lived files, without stalling its training."""

import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from durabench.checkpoint import reader
from durabench.checkpoint.background import BackgroundSaver
from durabench.checkpoint.files import StrPath
from durabench.checkpoint.format import trees
from durabench.checkpoint.format.unpickling import MapLocation
from durabench.checkpoint.io.directories import make_directories
from durabench.checkpoint.io.expiry import ExpiryTimer
from durabench.checkpoint.io.locks import WriterLock
from durabench.checkpoint.runtime import unreported_errors

#: A file's name includes its time to live, so a later writer can delete the files of one that died.
_NAME = re.compile(r"model_(?P<serial>[0-9]{20})(?:_ttl(?P<ttl_ms>[0-9]+)ms)?\.pth\.tar")
#: ``save`` waits only when the unwritten copies reach this much memory, or this number.
_QUEUE_BYTES = 1 << 30
_QUEUE_LENGTH = 32
_LONGEST_TTL_S = 1e12


class _HasStateDict(Protocol):
    """A model, as far as ``FileModelLoader`` needs one."""

    def state_dict(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class FileModelStorage:
    """The location of one saved model. It can be pickled and sent to another process."""

    path: str


_Callback = Callable[[FileModelStorage], object]


class FileModelLoader:
    """Saves copies of ``model`` in the background, and deletes each ``ttl`` seconds after writing it.

    The first ``save`` makes this the directory's only writer, until ``shutdown``. Any number of
    processes may load.
    """

    def __init__(self, model: _HasStateDict, dirname: StrPath, ttl: float | None = 20) -> None:
        if ttl is not None and not 0 <= ttl <= _LONGEST_TTL_S:
            raise ValueError(f"ttl must be a number of seconds, or None to keep files, not {ttl}.")
        self._model = model
        self._directory = Path(dirname).absolute()
        self._ttl_s = ttl
        self._lock = WriterLock(self._directory)
        self._expiry = ExpiryTimer()
        self._saver: BackgroundSaver | None = None
        self._started = False
        self._serial = 0
        self._leftovers_adopted = False
        self._callback_errors: deque[BaseException] = deque()

    def start(self) -> None:
        # Making the directory waits for the disk, which ``save`` should not do. If it fails here,
        # ``save`` tries again and raises the error.
        with suppress(OSError):
            make_directories(self._directory)
        self._started = True

    def shutdown(self) -> None:
        """Finish every save and its callback, and raise any failure that has not been raised yet."""
        self._started = False
        try:
            if self._saver:
                self._saver.close()
        finally:
            self._saver = None
            self._lock.release()
        self._raise_callback_error()

    def save(self, callback: _Callback | None = None) -> Future[FileModelStorage]:
        """Return once the model is copied. If an earlier save failed, raise its error and save nothing.

        Once the file is durable, ``callback`` is called, and after that the future finishes.
        """
        if not self._started:
            raise RuntimeError("This FileModelLoader is not running. Call start() before save().")
        if callback is not None and not callable(callback):
            raise TypeError(f"The callback must be a function, not a {type(callback).__name__}.")
        self._raise_callback_error()
        state = self._model.state_dict()
        with self._lock.writing() as fresh:
            if fresh:
                self._leftovers_adopted = False
            # The lock is fresh only once, and the save that took it may have failed just here.
            if not self._leftovers_adopted:
                self._adopt_leftovers()
                self._leftovers_adopted = True
            storage = self._new_storage()
            saver = self._saver = self._saver or BackgroundSaver(_queue_length(state))
        # This must be outside the lock. It may wait for the writer thread, and a callback on that
        # thread may be calling ``save``, which needs the lock.
        written = saver.save(state, storage.path)
        future = unreported_errors.TrackedFuture[FileModelStorage]()
        written.add_done_callback(partial(self._finish, storage, callback, future))
        return future

    def load(self, storage: FileModelStorage, map_location: MapLocation = None) -> dict[str, Any]:
        """Return the state dict, with its checksums verified."""
        try:
            state: dict[str, Any] = reader.load(storage.path, map_location, weights_only=True)
        except FileNotFoundError as error:
            error.add_note("It may have expired. Save with a longer ttl, or with ttl=None.")
            raise
        return state

    def latest(self) -> FileModelStorage | None:
        """Return the newest model in the directory, whichever process saved it."""
        files = self._files()
        return FileModelStorage(str(self._directory / files[-1][0])) if files else None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()

    def _files(self) -> list[re.Match[str]]:
        """Return a match of ``_NAME`` for each model in the directory, oldest first."""
        try:
            return list(filter(None, map(_NAME.fullmatch, sorted(os.listdir(self._directory)))))
        except FileNotFoundError:
            return []

    def _adopt_leftovers(self) -> None:
        """Number new files after those of earlier writers, and delete theirs when they expire."""
        for file in self._files():
            self._serial = max(self._serial, int(file["serial"]))
            if file["ttl_ms"]:
                path = self._directory / file[0]
                with suppress(FileNotFoundError):
                    age_s = max(time.time() - path.stat().st_mtime, 0)
                    self._expiry.delete_after(path, int(file["ttl_ms"]) / 1000 - age_s)

    def _new_storage(self) -> FileModelStorage:
        # The serial comes from the clock, so the name of an expired file is never used again. The
        # maximum keeps serials rising if the clock is set back.
        self._serial = max(time.time_ns(), self._serial + 1)
        ttl = "" if self._ttl_s is None else f"_ttl{math.ceil(self._ttl_s * 1000)}ms"
        return FileModelStorage(str(self._directory / f"model_{self._serial:020d}{ttl}.pth.tar"))

    def _finish(
        self,
        storage: FileModelStorage,
        callback: _Callback | None,
        future: Future[FileModelStorage],
        written: Future[Any],
    ) -> None:
        written_s, failure = time.monotonic(), written.exception()
        if callback is not None and failure is None:
            try:
                callback(storage)
            except BaseException as error:
                error.add_note(f"Raised by the callback for {storage.path}, which was saved.")
                unreported_errors.add(error)
                self._callback_errors.append(failure := error)
        # Schedule the deletion even after a failure, since the file may already have been in place.
        if self._ttl_s is not None:
            age_s = time.monotonic() - written_s
            self._expiry.delete_after(Path(storage.path), self._ttl_s - age_s)
        if failure is None:
            future.set_result(storage)
        else:
            future.set_exception(failure)

    def _raise_callback_error(self) -> None:
        if not self._callback_errors:
            return
        unreported_errors.mark_reported(first := self._callback_errors.popleft())
        while self._callback_errors:
            unreported_errors.mark_reported(later := self._callback_errors.popleft())
            first.add_note(f"A later callback failed too: {later!r}")
        raise first


def _queue_length(state: Mapping[str, Any]) -> int:
    """Return how many copies of this state may wait to be written."""
    size_bytes = sum(tensor.numel() * tensor.element_size() for _, tensor in trees.tensors(state))
    return max(1, min(_QUEUE_BYTES // max(size_bytes, 1), _QUEUE_LENGTH))
