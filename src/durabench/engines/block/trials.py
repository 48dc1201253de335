"""Records a subject under each schedule, and hands out the power cuts of each run."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import JsonValue

from durabench.engines.block import stored
from durabench.engines.block.cuts import BOUND, Planner
from durabench.engines.block.disk import DIRECTORY, NEIGHBOUR, Disk
from durabench.engines.block.lanes import LaneDisks
from durabench.engines.block.log import data_path, index_path, read_log, replayed
from durabench.engines.block.losses import BLOCK_BYTES
from durabench.engines.block.mounted_state import mounted_state
from durabench.engines.block.needs import apparent_disk_bytes
from durabench.engines.block.recorder import DiskContents
from durabench.engines.block.redundant import redundant_requests
from durabench.engines.block.schedules import SCHEDULES, Schedule, record
from durabench.engines.block.shrinking import simpler_cuts
from durabench.engines.block.trace import BASE_LOG, TRIAL_LOG, BlockTrace, Cut
from durabench.engines.engine import PlannedState, Recording
from durabench.engines.extents import ExtentMap
from durabench.storage.filesystems import refused
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import Subject
from durabench.system.linux.file_extents import file_extents
from durabench.system.linux.mounts import MountError

#: A run keeps so many snapshots of its disk, so that no state must replay the whole of its log.
_SNAPSHOTS = 64


@dataclass
class _Run:
    """One recorded run of the subject."""

    schedule: Schedule
    trace: BlockTrace
    #: The cuts of its bound, from which simpler ones are chosen.
    bound: list[Cut]
    #: The disk before its first request, and then at even intervals as far as any state has needed.
    snapshots: list[ExtentMap]
    stored: bool = False

    def disk(self, cut: Cut) -> ExtentMap:
        requests, snapshots = self.trace.requests, self.snapshots
        interval = len(requests) // _SNAPSHOTS + 1
        number = cut.flushed // interval
        while len(snapshots) <= number:
            stop = len(snapshots) * interval
            snapshots.append(replayed(requests[stop - interval : stop], TRIAL_LOG, snapshots[-1]))
        return self.trace.disk(snapshots[number], cut, served=number * interval)


class BlockTrials:
    """The trials of one subject on one disk. They all begin from the same starting state."""

    def __init__(
        self, subject: Subject, disk: Disk, lane_disks: LaneDisks, folder: Path, seed: int
    ) -> None:
        self._subject, self._folder = subject, folder
        #: In a lane, the lane's own disk takes the place of the one that recorded.
        self._disk, self._lane_disks = disk, lane_disks
        self._base_log = folder / stored.BASE
        self._planner = Planner(
            subject.promised,
            lambda output: subject.progress(output).in_focus,
            str(seed),
            disk.filesystem.journal,
        )

    def record(self, alive: Callable[[], None]) -> Iterator[Recording]:
        """Yield a recording for each schedule. The scratch disk never holds two at once."""
        own_blocks, row = self._prepare(), self._disk.filesystem.row
        base = replayed(read_log(self._base_log), BASE_LOG)
        for schedule in SCHEDULES:
            log = self._folder / schedule.name
            self._disk.load(DiskContents(base, (self._base_log,), log))
            trace = record(self._disk, self._subject, schedule, log, alive)
            redundant = redundant_requests(trace, log, row, own_blocks)
            plan = self._planner.plan(trace, not schedule.force, redundant)
            run = _Run(schedule, trace, [cut for cut, required in plan.cuts if required], [base])
            states = [self._planned(run, cut, required) for cut, required in plan.cuts]
            recording = Recording.of(states, trace.events())
            recording.name = recording.schedule = schedule.name
            recording.share = schedule.share
            recording.shared_copy_bytes = data_path(log).stat().st_size
            recording.bound, recording.same = BOUND, plan.same
            recording.lane = self._lane if row.mounts_twins else None
            yield recording
            data_path(log).unlink()
            index_path(log).unlink()

    def _prepare(self) -> list[range]:
        """Make the starting state, and return the ranges of the disk that hold the neighbour."""
        self._disk.format(self._base_log)
        try:
            with self._disk.mounted() as root:
                own_blocks = self._place_neighbour(root)
                (root / DIRECTORY).mkdir()
                self._subject.prepare(root / DIRECTORY)
        except MountError as error:
            self._disk.recorder.check()
            raise refused(self._disk.filesystem, error) from None
        self._disk.loop.wait_until_unmounted()
        self._disk.recorder.check()
        return own_blocks

    def _place_neighbour(self, root: Path) -> list[range]:
        """Give the neighbour its block before the subject has any, so that it is never the subject's."""
        if not self._disk.filesystem.row.plain_extents:
            return []
        with (root / NEIGHBOUR).open("ab", buffering=0) as neighbour:
            neighbour.write(b".")
            os.fsync(neighbour.fileno())
            extents = file_extents(neighbour.fileno(), BLOCK_BYTES) or ()
        return [range(start, start + size_bytes) for _, start, size_bytes in extents]

    @contextmanager
    def _lane(self, number: int) -> Iterator[None]:
        recording_disk = self._disk
        try:
            with self._lane_disks.like(recording_disk) as self._disk:
                yield
        finally:
            self._disk = recording_disk

    def _planned(self, run: _Run, cut: Cut, required: bool = False) -> PlannedState:
        return PlannedState(
            partial(self._opened, run, cut),
            required,
            lambda: (self._planned(run, simpler) for simpler in simpler_cuts(cut, run.bound)),
        )

    def _opened(self, run: _Run, cut: Cut) -> AbstractContextManager[CrashState]:
        state = partial(
            CrashState,
            output=run.trace.output_after(cut.marks),
            point=run.trace.point(cut),
            position=cut.position,
            keep=partial(self._keep, run, cut),
        )
        logs = (self._base_log, self._folder / run.schedule.name)
        return mounted_state(self._disk, run.disk(cut), logs, state)

    def _keep(
        self, run: _Run, cut: Cut, recordings: Path, search_name: str
    ) -> dict[str, JsonValue]:
        name = run.schedule.name
        locator = stored.CutLocator(recording=f"{search_name}-block", schedule=name, cut=cut)
        if not run.stored:
            manifest = stored.Manifest(
                filesystem=str(self._disk.filesystem),
                disk_bytes=apparent_disk_bytes(self._subject.size_bytes),
                start=run.trace.start,
                marks=run.trace.marks,
            )
            stored.keep(self._folder, name, manifest, recordings / locator.recording)
            run.stored = True
        return locator.model_dump(mode="json")
