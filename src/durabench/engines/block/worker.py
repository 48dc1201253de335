"""The processes of a block search, and the watch that is kept over them.

The recorder serves the disk. A worker mounts that disk and runs the search, in a mount namespace that
dies with it. The caller only watches those two, and the recorders that it lends to the worker's lanes,
so that it can always be interrupted.
"""

import dataclasses
import time
from collections.abc import Callable, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar

from durabench.engines.block.disk import Disk, attached_disk
from durabench.engines.block.lanes import LaneDisks, Lender, lending
from durabench.engines.block.needs import BANKS_IN_LOGS, apparent_disk_bytes
from durabench.engines.block.recorder import OwnRecorder, Recorder, recorder
from durabench.engines.block.selfcheck import self_check
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.sizes import MIB
from durabench.storage.filesystems import FilesystemSpec
from durabench.subjects.subject import Subject
from durabench.system.linux import mounts
from durabench.system.processes.children import (
    Channel,
    Child,
    ChildError,
    describe,
    forked,
    readable,
)

_T = TypeVar("_T")
#: What the worker does, given the disk, those for its lanes, and a function to call as a sign of life.
Work = Callable[[Disk, LaneDisks, Callable[[], None]], Iterator[_T]]

#: The subject bounds its own waits, of which one state has up to four. The worker counts as hung only
#: after those, the time for a mount, and the time to write its logs at this speed.
_WAITS_PER_STATE, _MOUNT_S, _SLOWEST_BYTES_PER_S = 4, 120, 10 * MIB
_POLL_S, _SIGN_OF_LIFE_S = 0.2, 1.0

#: The filesystems on which the engine has passed its own check in this process.
_self_checked: set[str] = set()


class _Signal(Enum):
    """What the worker tells its caller besides findings."""

    ALIVE = auto()
    SELF_CHECKED = auto()
    DONE = auto()


def supervised(
    work: Work[_T], subject: Subject, filesystem: FilesystemSpec, folder: Path
) -> Iterator[_T]:
    """Yield what ``work`` yields in the worker. A fault of the engine's own is an ``UntestableError``."""
    writing_s = BANKS_IN_LOGS * subject.size_bytes / _SLOWEST_BYTES_PER_S
    silence_s = _WAITS_PER_STATE * subject.timeout_s + _MOUNT_S + writing_s
    disk_bytes = apparent_disk_bytes(subject.size_bytes)

    def be_worker(channel: Channel) -> None:
        _be_worker(channel, work, filesystem, served, lender.disks, folder)

    with (
        recorder(disk_bytes) as served,
        lending(disk_bytes, folder) as lender,
        forked(be_worker) as worker,
    ):
        try:
            while (message := _next_message(worker, served, lender, silence_s)) is not _Signal.DONE:
                if isinstance(message, ChildError):
                    raise message
                if message is _Signal.SELF_CHECKED:
                    _self_checked.add(filesystem.name)
                elif message is not _Signal.ALIVE:
                    yield message
        except BaseException:
            # A worker that waits for the disk cannot die until the recorder's death fails the wait.
            served.child.kill()
            lender.end_all()
            raise


def _next_message(worker: Child, served: OwnRecorder, lender: Lender, silence_s: float) -> Any:
    deadline_s = time.monotonic() + silence_s
    try:
        while True:
            ready = readable([worker.channel.fileno(), *lender.descriptors], _POLL_S)
            lender.attend(ready)
            if worker.channel.fileno() in ready or worker.exited():
                return worker.receive(_SIGN_OF_LIFE_S)
            lender.check()
            if served.failed:
                raise served.failure()
            if time.monotonic() > deadline_s:
                raise ChildError(f"hung for {silence_s:.0f} s")
    except ChildError as error:
        raise UntestableError(
            f"The block engine's worker {error}.", "Check the free memory, and run again."
        ) from None


def _be_worker(
    channel: Channel,
    work: Work[_T],
    filesystem: FilesystemSpec,
    served: Recorder,
    lane_disks: LaneDisks,
    folder: Path,
) -> None:
    told_s = time.monotonic()

    def alive() -> None:
        nonlocal told_s
        if time.monotonic() > told_s + _SIGN_OF_LIFE_S:
            told_s = time.monotonic()
            channel.send(_Signal.ALIVE)

    try:
        mounts.keep_mounts_private()
        with attached_disk(served, filesystem, folder) as disk:
            if filesystem.name not in _self_checked:
                plain = FilesystemSpec(filesystem.name)
                self_check(dataclasses.replace(disk, filesystem=plain), folder)
                channel.send(_Signal.SELF_CHECKED)
            for finding in work(disk, lane_disks, alive):
                channel.send(finding)
    except Exception as error:
        # If the disk underneath has failed, that is the cause of whatever else went wrong.
        served.check()
        if isinstance(error, BadInputError | UntestableError):
            raise
        if not isinstance(error, ChildError):
            raise _own_fault(error) from error
        channel.send(error)
    channel.send(_Signal.DONE)


def _own_fault(error: Exception) -> UntestableError:
    # An OSError's file name would put a path of this machine in the result.
    cause = error.strerror if isinstance(error, OSError) and error.strerror else describe(error)
    return UntestableError(
        f"The block engine failed ({cause}).",
        "Check the free space, and run again with DURABENCH_DEBUG=1 to see where.",
    )
