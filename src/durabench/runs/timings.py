"""Turns timed saves into records. A save that does not load back, bit for bit, is never one.

Every rank runs this in step. A time is the slowest rank's, and memory and disk are the sum of all.
"""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from durabench.records.schema import Baseline, Note, Outcome, Timing
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.runs.needs import room_bytes
from durabench.runs.places import Place
from durabench.runs.session import Session
from durabench.storage.images import image_io_mode
from durabench.strategies.contract import StrategySpec
from durabench.subjects.judge import as_one, judgement_of, without_path
from durabench.subjects.subject import Judgement
from durabench.system.processes.children import ChildError, call_forked
from durabench.timing.baseline import Raw, raw_write
from durabench.timing.restore import Restored, restore
from durabench.timing.saver import Saved, TimedWriter, started_saver


class Sample:
    """One strategy in a fresh directory: primed, saving when asked, then restored."""

    def __init__(
        self, session: Session, place: Place, strategy: StrategySpec, directory: Path
    ) -> None:
        self._session = session
        self._team = session.team
        self._place = place
        self._strategy = strategy
        self._directory = directory
        self._cell = place.cell(strategy, session.plan.bank.size_bytes)
        self._process = ExitStack()
        self._saver: TimedWriter
        self._saved: list[Saved]

    def prime(self) -> None:
        """As in the middle of a long job: the next save replaces an old one, and reuses buffers."""
        plan = self._session.plan
        join = self._team.new_group(plan.limit_s)

        def start() -> None:
            saver = started_saver(self._strategy, plan.shard, self._directory, plan.limit_s, join)
            self._saver = self._process.enter_context(saver)

        self._team.together(start)
        for _ in range(self._strategy.keeps):
            self.save()
            self.advance()

    def save(self) -> None:
        self._saved = self._team.together(self._saver.save)

    def advance(self) -> None:
        self._team.together(self._saver.advance)

    def stop(self) -> None:
        self._process.close()

    def timing(self, round_number: int, **more: Any) -> Timing:
        slowest = max(self._saved, key=lambda saved: saved.durable_s)
        return Timing(
            **self._cell.model_dump(),
            round=round_number,
            stall_s=max(saved.stall_s for saved in self._saved),
            ack_s=max(saved.ack_s for saved in self._saved),
            durable_s=slowest.durable_s,
            extra_memory_bytes=sum(saved.extra_memory_bytes for saved in self._saved),
            peak_disk_bytes=sum(self._saved[r].peak_disk_bytes for r in set(self._place.hosts)),
            phases_s=slowest.phases_s,
            io_mode=slowest.io_mode,
            **more,
        )

    def verified(self) -> list[Restored] | None:
        """Loads the last save. If that is not what was saved, records the failure."""
        plan, step = self._session.plan, self._saved[0].step
        join = self._team.new_group(plan.limit_s)
        saved = (self._strategy, plan.shard, self._saver.fingerprint, self._directory, step)
        try:
            shards = self._team.together(lambda: restore(*saved, plan.limit_s, join))
        except ChildError as error:
            self.fail(Judgement(Verdict.LOST, step, detail=f"load {error}"))
            return None
        judgement = judgement_of(step, as_one([shard.loaded for shard in shards]))
        if judgement.verdict is not Verdict.INTACT:
            self.fail(judgement)
            return None
        return shards

    def finish(self, round_number: int) -> None:
        # The saver goes first, so that its bank and the restored one never share the memory.
        self._team.together(self.stop)
        cold = all(self._team.gather(self._place.evict(self._directory)))
        if shards := self.verified():
            timing = self.timing(
                round_number,
                restore_s=max(shard.seconds for shard in shards),
                restore_cold=cold,
                restore_memory_bytes=sum(shard.memory_bytes for shard in shards),
            )
            self._session.record(timing)

    def fail(self, judgement: Judgement) -> None:
        judgement = replace(judgement, detail=without_path(judgement.detail, self._directory))
        fields = self._cell.model_dump() | vars(judgement)
        point = "in a timed round, with no fault"
        self._session.record(
            Outcome(**fields, fault=Fault.NONE, engine=EngineName.LIVE, point=point)
        )


@contextmanager
def sample(session: Session, place: Place, strategy: StrategySpec) -> Iterator[Sample]:
    """A save that raises, dies or hangs within the block ends it, and is recorded."""
    room = room_bytes(strategy, session.plan.bank.size_bytes)
    with place.fresh_for(session.team, room) as directory:
        current = Sample(session, place, strategy, directory)
        try:
            yield current
        except ChildError as error:
            current.fail(Judgement(Verdict.STUCK, detail=f"a save {error}"))
        finally:
            current.stop()


def time_save(session: Session, place: Place, strategy: StrategySpec, round_number: int) -> None:
    with sample(session, place, strategy) as current:
        current.prime()
        current.save()
        current.finish(round_number)


def time_sustained(session: Session, place: Place, strategy: StrategySpec) -> None:
    """Only the last save is verified: reading each back would give the drive's cache a rest."""
    duration_s = session.plan.sustain_s
    with sample(session, place, strategy) as current:
        current.prime()
        started_s = time.monotonic()
        for round_number in itertools.count(1):
            at_s = time.monotonic() - started_s
            session.watcher.states(int(at_s), int(duration_s))
            current.save()
            session.record(current.timing(round_number, sustained_at_s=at_s))
            if session.team.gather(time.monotonic() - started_s >= duration_s)[0]:
                break
            current.advance()
        session.team.together(current.stop)
        current.verified()


def time_baseline(session: Session, place: Place, io_mode: str, round_number: int) -> None:
    plan, team, target = session.plan, session.team, place.target
    with place.fresh_for(team, plan.bank.size_bytes) as scratch:
        if place.filesystem and image_io_mode(scratch) != "direct":
            message = f"{target.name} reaches its target through the page cache, not by direct I/O."
            session.record(Note(message=message, remedy="Keep the image on a local disk."))
        join = team.new_group(plan.limit_s)

        def write() -> Raw | None:
            join()
            path, seed = scratch / f"raw-{team.rank}", plan.shard.seed + round_number
            return raw_write(path, max(plan.shard.size_bytes, 1), seed, io_mode == "direct")

        try:
            shards = team.together(lambda: call_forked(write, plan.limit_s))
        except ChildError as error:
            reason = without_path(str(error), scratch)
            session.record(Note(message=f"The {io_mode} baseline on {target.name} {reason}."))
            return
    if all(shards):
        slowest = max(filter(None, shards), key=lambda raw: raw.write_s + raw.flush_s)
        session.record(
            Baseline(
                target=target.name,
                filesystem=target.filesystem,
                size_bytes=plan.bank.size_bytes,
                ranks=plan.ranks,
                round=round_number,
                write_s=slowest.write_s,
                flush_s=slowest.flush_s,
                io_mode=io_mode,
            )
        )
