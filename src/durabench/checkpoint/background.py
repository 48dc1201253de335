"""Background saves, which stall the caller only while the tensors are copied."""

import os
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Self

from durabench.checkpoint.files import StrPath
from durabench.checkpoint.format.pickle_record import PickleToWrite
from durabench.checkpoint.format.pickling import CapturedObject, capture
from durabench.checkpoint.format.snapshot_buffer import SnapshotBuffer
from durabench.checkpoint.io import outputs
from durabench.checkpoint.runtime import unreported_errors
from durabench.checkpoint.runtime.collector import collector_paused
from durabench.checkpoint.runtime.gil_pacing import GilPacer
from durabench.checkpoint.writer import Receipt, write_archive
from durabench.phases import Phase, timed


class _QueuedSave(unreported_errors.TrackedFuture[Receipt]):
    """The future of one save. It also holds the snapshot until the writer thread takes it."""

    def __init__(self, buffer: SnapshotBuffer, write: Callable[[], Receipt]) -> None:
        super().__init__()
        self.work: tuple[SnapshotBuffer, Callable[[], Receipt]] | None = (buffer, write)


class BackgroundSaver:
    """Copies the tensors, and then saves the copy durably on another thread.

    Saves finish in the order in which they were asked for. Up to ``max_in_flight`` saves may be
    unfinished. Each of them holds one copy of the tensors, whose memory is reused until ``close``.
    When a save fails, its future gets the error, and the next ``save``, ``wait`` or ``close`` also
    raises it, once.
    """

    #: As ``pickle_protocol`` is for ``durabench.save``.
    _pickle_protocol: int | None = None

    def __init__(self, max_in_flight: int = 1) -> None:
        if max_in_flight < 1:
            raise ValueError(f"max_in_flight must be at least 1, not {max_in_flight}.")
        self._max_in_flight = max_in_flight
        self._closed = False
        self._start_afresh()
        _savers.add(self)

    def save(self, obj: object, path: StrPath) -> Future[Receipt]:
        """Return once ``obj`` is free to change. The future finishes once the file is durable."""
        output, phases_s = outputs.at_path(path), dict[str, float]()
        with timed(phases_s, Phase.QUEUE):
            buffer = self._take_buffer()
        try:
            with timed(phases_s, Phase.SNAPSHOT), collector_paused():
                captured, contents = capture(obj, protocol=self._pickle_protocol)
                buffer.take(captured, contents)
            save = _QueuedSave(
                buffer, partial(_write, captured, buffer, GilPacer(), output, phases_s)
            )
        except BaseException:
            self._return_buffer(buffer)
            raise
        self._enqueue(save)
        return save

    def wait(self, timeout_s: float | None = None) -> None:
        """Return once every save so far is durable and its callbacks have run."""
        self._settle(timeout_s)
        self._raise_failure()

    def close(self) -> None:
        """Wait for every save, and then free the memory of the snapshots."""
        with self._changed:
            self._closed = True
        self._settle(None)
        with self._changed:
            while self._spare_buffers:
                self._spare_buffers.pop().free()
        self._raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _start_afresh(self) -> None:
        """Forget all saves. A forked child does so too, because it has no writer thread."""
        self._changed = threading.Condition()
        self._queue: deque[_QueuedSave] = deque()
        self._failed: list[BaseException] = []
        self._spare_buffers: list[SnapshotBuffer] = []
        self._buffers_in_use = 0
        self._writing = False
        self._writer: threading.Thread | None = None

    def _take_buffer(self) -> SnapshotBuffer:
        with self._changed:
            if self._on_writer() and self._buffers_in_use >= self._max_in_flight:
                raise RuntimeError("A callback cannot wait for room: only its thread makes any.")
            self._changed.wait_for(lambda: self._buffers_in_use < self._max_in_flight)
            if self._closed:
                raise RuntimeError("This BackgroundSaver is closed.")
            self._raise_failure()
            buffer = self._spare_buffers.pop() if self._spare_buffers else SnapshotBuffer()
            self._buffers_in_use += 1
            return buffer

    def _return_buffer(self, buffer: SnapshotBuffer) -> None:
        with self._changed:
            self._spare_buffers.append(buffer)
            self._buffers_in_use -= 1
            self._changed.notify_all()

    def _enqueue(self, save: _QueuedSave) -> None:
        """Queue the save, and start a writer thread if none is running."""
        with self._changed:
            self._queue.append(save)
            if self._writing:
                return
            # The thread is not a daemon, so the interpreter finishes the save before it exits.
            writer = threading.Thread(
                target=self._drain, name=unreported_errors.WRITER_THREAD, daemon=False
            )
            self._writing, self._writer = True, writer
            # Once the main thread has ended, nothing would wait for a new thread. The save is then
            # written on the calling thread, as it is when no thread can be started.
            if threading.main_thread().is_alive():
                with suppress(RuntimeError):
                    writer.start()
                    return
            self._writer = None
        self._drain()

    def _drain(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._writing = False
                    self._changed.notify_all()
                    return
                save = self._queue.popleft()
            try:
                self._finish(save)
            except BaseException:
                # A callback can raise SystemExit, for example. The later saves must still be
                # written.
                traceback.print_exc()

    def _finish(self, save: _QueuedSave) -> None:
        assert save.work
        (buffer, write), save.work = save.work, None
        try:
            announce = partial(save.set_result, write())
        except BaseException as error:
            # The error may be kept for a long time, and its frames would keep the snapshot alive.
            traceback.clear_frames(error.__traceback__)
            announce = partial(save.set_exception, error)
            unreported_errors.add(error)
            with self._changed:
                self._failed.append(error)
        # Free the buffer first, so that whoever waits on the future can start the next save at once.
        self._return_buffer(buffer)
        announce()

    def _settle(self, timeout_s: float | None) -> None:
        if self._on_writer():
            raise RuntimeError("A callback cannot wait for the saver that is running it.")
        with self._changed:
            if not self._changed.wait_for(lambda: not self._writing, timeout_s):
                raise TimeoutError(f"A background save is still running after {timeout_s} s.")
            writer, self._writer = self._writer, None
        if writer:
            writer.join()

    def _on_writer(self) -> bool:
        return threading.current_thread() is self._writer

    def _raise_failure(self) -> None:
        with self._changed:
            failed, self._failed = self._failed, []
        if not failed:
            return
        for error in failed:
            unreported_errors.mark_reported(error)
        first, *later = failed
        for error in later:
            first.add_note(f"A later background save failed too: {error!r}")
        raise first


def _write(
    captured: CapturedObject,
    buffer: SnapshotBuffer,
    pacer: GilPacer,
    output: outputs.Output,
    phases_s: dict[str, float],
) -> Receipt:
    pacer.give_way()
    with timed(phases_s, Phase.SERIALIZE):
        parts = captured.pickle().finish(pacer.paced)
        pickled = PickleToWrite(sum(map(len, parts)), parts.copy, buffer.arrays)
    put_storages = partial(buffer.put, pacer)
    return write_archive(output, pickled, buffer.records, put_storages, phases_s, pacer)


_savers: weakref.WeakSet[BackgroundSaver] = weakref.WeakSet()


def _after_fork() -> None:
    for saver in _savers:
        saver._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
