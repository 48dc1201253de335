"""One subject on one filesystem: record each schedule, then judge its crash states in turn."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

from durabench.engines.block import recordings
from durabench.engines.block.cuts import plan
from durabench.engines.block.disk import DIRECTORY, Disk
from durabench.engines.block.examiner import Examiner
from durabench.engines.block.extents import ExtentMap
from durabench.engines.block.log import data_path, index_path, read_log, replayed
from durabench.engines.block.recorder import DiskContents
from durabench.engines.block.schedules import SCHEDULES, Schedule, record
from durabench.engines.block.trace import BASE_LOG, BlockTrace, Cut
from durabench.records.schema import Note, Outcome, Trial
from durabench.records.sizes import GIB, MIB
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.storage.filesystems import refused
from durabench.subjects.subject import Search
from durabench.system.linux.mounts import MountError

#: A trial that wrote more than this is kept for replay only if some state of it was unsafe.
ALWAYS_KEPT_BYTES = 32 * MIB
#: And over this, only for a verdict that no trial before it can replay.
KEPT_ONCE_BYTES = GIB


@dataclass(frozen=True)
class _Share:
    """One schedule's part of what is left of the budget."""

    states: float
    until_s: float


class BlockSearch:
    def __init__(
        self, search: Search, disk: Disk, disk_bytes: int, folder: Path, alive: Callable[[], None]
    ) -> None:
        self._search, self._disk, self._folder, self._alive = search, disk, folder, alive
        self._disk_bytes = disk_bytes
        self._examiner = Examiner(disk, search.subject)
        self._base = ExtentMap()
        self._tried = 0
        self._replayable: set[Verdict] = set()
        seconds = search.budget.seconds
        self._until_s = time.monotonic() + (math.inf if seconds is None else seconds)

    def findings(self) -> Iterator[Outcome | Trial | Note]:
        self._prepare()
        # One at a time, so that the scratch disk never holds two trials.
        for index, schedule in enumerate(SCHEDULES):
            share = self._share(schedule, SCHEDULES[index + 1 :])
            late = time.monotonic() > self._until_s and not schedule.least_states
            if share.states and not late:
                yield from self._trial(schedule, share)
            elif schedule.least_states:
                yield Note(
                    message=f"The budget left no state for the {schedule.name} schedule, without "
                    "which an unsafe save can look safe.",
                    remedy="Allow at least 6 states.",
                )

    def _prepare(self) -> None:
        log = self._folder / recordings.BASE
        self._disk.format(log)
        try:
            with self._disk.mounted() as root:
                (root / DIRECTORY).mkdir()
                self._search.subject.prepare(root / DIRECTORY)
        except MountError as error:
            self._disk.recorder.check()
            raise refused(self._disk.filesystem, error) from None
        self._disk.loop.wait_until_unmounted()
        self._disk.recorder.check()
        self._base = replayed(read_log(log), BASE_LOG)

    def _share(self, schedule: Schedule, later: tuple[Schedule, ...]) -> _Share:
        part = schedule.weight / (schedule.weight + sum(other.weight for other in later))
        now_s = time.monotonic()
        until_s = now_s + (self._until_s - now_s) * part
        if self._search.budget.states is None:
            return _Share(math.inf, until_s)
        left = self._search.budget.states - self._tried
        # A small budget is split between the schedules that must not be missed.
        needed = sum(bool(other.least_states) for other in (schedule, *later))
        least = min(schedule.least_states, math.ceil(left / max(needed, 1)))
        return _Share(max(least, round(left * part)), until_s)

    def _trial(self, schedule: Schedule, share: _Share) -> Iterator[Outcome | Trial | Note]:
        search, log = self._search, self._folder / schedule.name
        self._disk.load(DiskContents(self._base, (self._folder / recordings.BASE,), log))
        trace = record(self._disk, search.subject, schedule, log, self._alive)
        cuts = plan(trace, search.subject.claim, str(search.seed), quiet=not schedule.force)
        log_bytes, kept = data_path(log).stat().st_size, None
        before = self._tried
        for tried, cut in enumerate(cuts):
            late = time.monotonic() > share.until_s and tried >= max(schedule.least_states, 1)
            if late or tried >= share.states:
                break
            outcome = self._outcome(schedule, trace, cut)
            # Kept before the failure is told, so that an interrupted run can replay all it showed.
            if kept is None and self._worth_keeping(log_bytes, outcome.verdict):
                kept = yield from self._keep(schedule, trace)
            if kept:
                self._replayable.add(outcome.verdict)
            elif outcome.verdict.unsafe:
                outcome = outcome.model_copy(update={"replay": None})
            self._tried += 1
            search.progress(self._tried, before + int(min(len(cuts), share.states)))
            yield outcome
        yield Trial(
            **search.cell.model_dump(),
            id=self._trial_id(schedule),
            fault=Fault.POWER_CUT,
            engine=EngineName.BLOCK,
            schedule=schedule.name,
            states_tried=self._tried - before,
            states_total=len(cuts),
            events=trace.events(),
        )
        data_path(log).unlink()
        index_path(log).unlink()

    def _worth_keeping(self, log_bytes: int, verdict: Verdict) -> bool:
        if self._search.recordings is None:
            return False
        if log_bytes <= ALWAYS_KEPT_BYTES:
            return True
        return verdict.unsafe and (log_bytes <= KEPT_ONCE_BYTES or verdict not in self._replayable)

    def _trial_id(self, schedule: Schedule) -> str:
        return f"{self._search.name}-{schedule.name}"

    def _outcome(self, schedule: Schedule, trace: BlockTrace, cut: Cut) -> Outcome:
        logs = (self._folder / recordings.BASE, self._folder / schedule.name)
        contents = DiskContents(trace.disk(self._base, cut), logs, self._folder / "overlay", False)
        judgement = self._examiner.examine(contents, trace.output_after(cut.marks))
        reference = recordings.Reference(
            recording=f"{self._search.name}-block", schedule=schedule.name, cut=cut
        )
        return self._search.outcome(
            Fault.POWER_CUT,
            EngineName.BLOCK,
            judgement,
            point=trace.point(cut),
            trial=self._trial_id(schedule),
            position=cut.position,
            replay=reference.model_dump(mode="json") if self._search.recordings else None,
        )

    def _keep(self, schedule: Schedule, trace: BlockTrace) -> Generator[Note, None, bool]:
        assert self._search.recordings
        manifest = recordings.Manifest(
            filesystem=str(self._disk.filesystem),
            disk_bytes=self._disk_bytes,
            start=trace.start,
            marks=trace.marks,
        )
        try:
            folder = self._search.recordings / f"{self._search.name}-block"
            recordings.keep(self._folder, schedule.name, manifest, folder)
        except OSError as error:
            yield Note(
                message=f"Trial {self._trial_id(schedule)} cannot be replayed: its recording could "
                f"not be kept ({error.strerror}).",
                remedy="Put the result on a disk with more room, with --out.",
            )
            return False
        return True
