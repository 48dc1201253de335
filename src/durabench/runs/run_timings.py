"""Turns timed saves into records. A save that does not load back, bit for bit, never becomes a timing.

Every rank runs this in step. A time is the slowest rank's, and memory and disk are the sum of all.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from durabench.banks.fingerprint import Fingerprint
from durabench.records.host_load import HostLoad
from durabench.records.schema import Baseline, Note, Record, Timing
from durabench.records.verdicts import EngineName, Fault
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.carried import Carried, OldCheckpoint, put_in_place
from durabench.runs.plan import Plan, TimingSettings
from durabench.runs.sharing import fresh_for
from durabench.runs.watcher import Watcher
from durabench.storage.storage import Storage
from durabench.subjects.blame import Workplace
from durabench.subjects.judgement import Judgement, without_path
from durabench.subjects.resume import judge_loaded, load_failed, save_failed
from durabench.subjects.strategy import room_bytes
from durabench.system.processes.children import ChildError, call_forked
from durabench.system.processes.teams import Team
from durabench.timing.baseline import Raw, raw_write
from durabench.timing.load_meter import LoadMeter
from durabench.timing.restore import Restored, restore
from durabench.timing.saver import Saved, TimedWriter, started_saver

#: Reading the machine's load rests the drive for a moment, so a sustained run does it only this often.
_SUSTAINED_LOAD_INTERVAL_S = 5.0


class Sample:
    """One strategy in a fresh directory. It is primed, saves when asked to, and is then restored."""

    def __init__(
        self, settings: TimingSettings, team: Team, candidate: StrategyCandidate, directory: Path
    ) -> None:
        self._team, self._storage, self._strategy = team, candidate.storage, candidate.strategy
        self._shard, self._limit_s = settings.bank.shard(team.rank, team.size), settings.limit_s
        self._cell = replace(candidate, bank=settings.bank).cell(candidate.storage)
        self._directory = directory
        size_bytes = settings.bank.size_bytes
        self.place = Workplace(directory, size_bytes, room_bytes(self._strategy, size_bytes))
        self._process = ExitStack()
        self._writer: TimedWriter
        self._saved: list[Saved]
        #: How long after its flush the last save had reached a server, where that is known.
        self._upload_s: float | None = None
        self._meter = LoadMeter(team, self._storage.directory, directory)
        #: The timings and failures so far, which the caller stores.
        self.records: list[Record] = []

    @property
    def fingerprint(self) -> Fingerprint:
        return self._writer.fingerprint

    @property
    def step(self) -> int:
        """The step of the last save."""
        return self._saved[0].step

    def prime(self, known: Fingerprint | None = None) -> None:
        """Save until the next save replaces an old checkpoint and reuses buffers, as in a long job."""
        self._start(known)
        for _ in range(self._strategy.keeps):
            self.save()
            self.advance()

    def carry_on(self, old: Sequence[OldCheckpoint], known: Fingerprint | None) -> None:
        """Get ready to replace checkpoints that earlier turns left, in the place of priming."""
        # No old checkpoint holds this step, so none can pass for the new one.
        step = max(len(old), *(each.step for each in old)) + 1
        self._start(known)
        self._writer.rehearse(range(step - len(old) - 1, step))
        put_in_place(old, self._directory)
        self._writer.advance(step)

    def _start(self, known: Fingerprint | None) -> None:
        join = self._team.new_group(self._limit_s)

        def start() -> None:
            writer = started_saver(
                self._strategy, self._shard, self._directory, self._limit_s, join, known
            )
            self._writer = self._process.enter_context(writer)

        self._team.together(start)

    def save(self) -> None:
        self._saved = self._team.together(self._writer.save)
        began_s = time.perf_counter()
        arrived = all(self._team.gather(self._storage.wait_for_server(self._directory)))
        self._upload_s = time.perf_counter() - began_s if arrived else None

    def advance(self) -> None:
        self._team.together(self._writer.advance)

    def stop(self) -> None:
        self._process.close()

    def load(self) -> HostLoad | None:
        """Return what other work did since the round began, or since this was last called."""
        return self._meter.take()

    def timing(self, round_number: int, **more: Any) -> Timing:
        slowest = max(self._saved, key=lambda saved: saved.durable_s)
        return Timing(
            **self._cell.model_dump(),
            round=round_number,
            stall_s=max(saved.stall_s for saved in self._saved),
            ack_s=max(saved.ack_s for saved in self._saved),
            durable_s=slowest.durable_s,
            at_server_s=None if self._upload_s is None else slowest.durable_s + self._upload_s,
            extra_memory_bytes=sum(saved.extra_memory_bytes for saved in self._saved),
            peak_disk_bytes=sum(self._saved[r].peak_disk_bytes for r in set(self._storage.hosts)),
            phases_s=slowest.phases_s,
            io_mode=slowest.io_mode,
            **more,
        )

    def verified(self) -> list[Restored] | None:
        """Load the last save. If that is not what was saved, record the failure and return ``None``."""
        step, join = self.step, self._team.new_group(self._limit_s)
        saved = (self._strategy, self._shard, self.fingerprint, self._directory, step)
        try:
            shards = self._team.together(lambda: restore(*saved, self._limit_s, join))
        except ChildError as error:
            self.fail(load_failed(step, error, self.place))
            return None
        judgement = judge_loaded(step, [shard.loaded for shard in shards])
        if judgement.verdict.unsafe:
            self.fail(judgement)
            return None
        return shards

    def finish(self, round_number: int) -> None:
        self._meter.pause()
        # The writer ends first, so that its bank and the restored one never share the memory.
        self._team.together(self.stop)
        self._meter.start()
        cold = all(self._team.gather(self._storage.evict(self._directory)))
        if shards := self.verified():
            timing = self.timing(
                round_number,
                restore_s=max(shard.seconds for shard in shards),
                restore_cold=cold,
                restore_memory_bytes=sum(shard.memory_bytes for shard in shards),
                load=self.load(),
            )
            self.records.append(timing)

    def fail(self, judgement: Judgement) -> None:
        judgement = replace(judgement, detail=without_path(judgement.detail, self._directory))
        point = "in a timed round, with no fault"
        self.records.append(judgement.outcome(self._cell, Fault.NONE, EngineName.LIVE, point=point))


def _fresh(
    settings: TimingSettings, team: Team, candidate: StrategyCandidate
) -> AbstractContextManager[Path]:
    room = room_bytes(candidate.strategy, settings.bank.size_bytes)
    return fresh_for(team, candidate.storage, room)


@contextmanager
def sample(settings: TimingSettings, team: Team, candidate: StrategyCandidate) -> Iterator[Sample]:
    """Yield a new sample, in a directory of its own.

    A save that raises, dies or hangs ends the block, and becomes a record.
    """
    with _fresh(settings, team, candidate) as directory:
        current = Sample(settings, team, candidate, directory)
        try:
            yield current
        except ChildError as error:
            current.fail(save_failed(error, current.place))
        finally:
            current.stop()


def time_save(
    plan: Plan, team: Team, index: int, round_number: int, carried: Carried
) -> list[Record]:
    """Take one round of the plan's candidate with this index."""
    settings, candidate = plan.timing, plan.strategy_candidates[index]
    assert settings
    with sample(settings, team, candidate) as current:
        if old := carried.take(candidate):
            current.carry_on(old, carried.fingerprint)
        else:
            current.prime(carried.fingerprint)
        # A real checkpoint is read anew in each round, and its values may have changed.
        carried.fingerprint = None if settings.bank.source else current.fingerprint
        current.save()
        current.finish(round_number)
        if isinstance(current.records[-1], Timing):
            carried.offer(candidate, current.place.directory, current.step)
    return current.records


def time_sustained(
    settings: TimingSettings, team: Team, candidate: StrategyCandidate, watcher: Watcher
) -> Iterator[Record]:
    """Save without a pause. Only the last save is verified, since reading would rest the drive's cache."""
    with sample(settings, team, candidate) as current:
        current.prime()
        started_s = time.monotonic()
        load_due_s = 0.0
        for round_number in itertools.count(1):
            at_s = time.monotonic() - started_s
            watcher.states(int(at_s), int(settings.sustain_s), "s")
            current.save()
            load = None
            if team.gather(at_s >= load_due_s)[0]:
                load, load_due_s = current.load(), at_s + _SUSTAINED_LOAD_INTERVAL_S
            yield current.timing(round_number, sustained_at_s=at_s, load=load)
            if team.gather(time.monotonic() - started_s >= settings.sustain_s)[0]:
                break
            current.advance()
        team.together(current.stop)
        current.verified()
    yield from current.records


def baseline_modes(storage: Storage) -> list[str]:
    return ["buffered"] if "direct" in storage.refused else ["buffered", "direct"]


def time_baseline(
    settings: TimingSettings, team: Team, storage: Storage, io_mode: str, round_number: int
) -> list[Record]:
    """Write and flush as many bytes as the bank has, with no serializer."""
    shard, target = settings.bank.shard(team.rank, team.size), storage.target
    with fresh_for(team, storage, settings.bank.size_bytes) as scratch:
        records: list[Record] = [*storage.timing_notes(scratch)]
        join = team.new_group(settings.limit_s)

        def write() -> Raw | None:
            join()
            path, seed = scratch / f"raw-{team.rank}", shard.seed + round_number
            return raw_write(path, max(shard.size_bytes, 1), seed, io_mode == "direct")

        meter = LoadMeter(team, storage.directory, scratch)
        try:
            shards = team.together(lambda: call_forked(write, settings.limit_s))
        except ChildError as error:
            reason = without_path(str(error), scratch)
            return [*records, Note(message=f"The {io_mode} baseline on {target.name} {reason}.")]
        if not all(shards):
            return records
        slowest = max(filter(None, shards), key=lambda raw: raw.write_s + raw.flush_s)
        baseline = Baseline(
            target=target.name,
            filesystem=target.filesystem,
            size_bytes=settings.bank.size_bytes,
            ranks=team.size,
            round=round_number,
            write_s=slowest.write_s,
            flush_s=slowest.flush_s,
            io_mode=io_mode,
            load=meter.take(),
        )
    return [*records, baseline]
