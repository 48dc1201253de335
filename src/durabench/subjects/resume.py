"""Checks a strategy's files as a restarted job would: load them, save the next step, and load that.

It all happens in fresh processes, so that nothing which the writer held in memory can help.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from durabench.banks.bank import Bank
from durabench.banks.fingerprint import Fingerprint, Loaded
from durabench.banks.spec import BankSpec
from durabench.records.verdicts import Reason, Verdict
from durabench.strategies.contract import Strategy, StrategySpec, wait_for_acknowledgement
from durabench.subjects.blame import NotToBlameError, Workplace
from durabench.subjects.judgement import Judgement
from durabench.subjects.ready_banks import bank_at, ready_banks
from durabench.subjects.reloads import Reloads, contents_digest
from durabench.system.processes.children import Channel, ChildError
from durabench.system.processes.groups import barrier, call_group, forked_group
from durabench.system.processes.symptoms import harness_work

#: The load after the next save is compared with this many earlier steps too, to name a rollback.
_EARLIER_STEPS = 2
_LOAD, _NEXT_SAVE = "load", "the next save"
#: It stands for the acknowledged step until the very first save has been acknowledged.
NOTHING_ACKED = -1
#: With nothing to lose, a job may fail to start if it mends the cause. It gets this many starts in all.
_STARTS = 3
_RELOADS = Reloads()


def judge_loaded(acked_step: int, shards: Sequence[Loaded | None]) -> Judgement:
    """Compare what each rank loaded with the step that was acknowledged."""
    loaded = {rank: shard for rank, shard in enumerate(shards) if shard}
    if wrong := next((shard for shard in loaded.values() if shard.step is None), None):
        reason = Reason.WRONG_VALUES if wrong.wrong_values else None
        return Judgement(Verdict.CORRUPT, acked_step, None, wrong.detail, reason)
    first_ranks = {shard.step: rank for rank, shard in reversed(loaded.items())}
    if len(first_ranks) > 1:
        steps = (f"rank {rank} has step {step}" for step, rank in reversed(first_ranks.items()))
        detail = "the shards are of different steps: " + ", ".join(steps)
        return Judgement(Verdict.CORRUPT, acked_step, None, detail)
    if len(loaded) < len(shards) or (step := loaded[0].step) is None:
        return Judgement(Verdict.LOST, acked_step, None, "load returned None")
    if step < acked_step:
        detail = f"loaded step {step}, but step {acked_step} was acknowledged"
        return Judgement(Verdict.ROLLED_BACK, acked_step, step, detail)
    return Judgement(Verdict.INTACT, acked_step, step)


def _judge_start(acked_step: int, shards: Sequence[Loaded | None]) -> Judgement:
    """As ``judge_loaded``, but a job to which nothing was promised may find no checkpoint."""
    judgement = judge_loaded(acked_step, shards)
    if acked_step != NOTHING_ACKED or judgement.verdict is not Verdict.LOST:
        return judgement
    if any(shards):
        return Judgement(Verdict.CORRUPT, detail="some ranks loaded a step, and others got None")
    return Judgement(Verdict.INTACT)


def load_failed(acked_step: int, error: ChildError, place: Workplace) -> Judgement:
    """Return the verdict on a load that failed with no fault, and that cannot be tried again."""
    try:
        place.check("load", error, writing=False)
    except NotToBlameError as trouble:
        return trouble.judgement
    return Judgement(Verdict.LOST, acked_step, None, f"load {error}")


def save_failed(error: ChildError, place: Workplace) -> Judgement:
    """Return the verdict on a save that failed with no fault, and that cannot be tried again."""
    try:
        place.check("a save", error)
    except NotToBlameError as trouble:
        return trouble.judgement
    return Judgement(Verdict.STUCK, detail=f"a save {error}", reason=Reason.WRITER_FAILED)


@dataclass(frozen=True)
class Shard:
    """One rank's part of a crash state."""

    bank: BankSpec
    fingerprint: Fingerprint
    directory: Path


class _Restart(NamedTuple):
    """How one restart went: its verdict, the stage that it reached, and the error that ended it."""

    judgement: Judgement
    stage: str
    error: ChildError | None = None


@dataclass(frozen=True)
class RestartedJob:
    """A job that starts again on the files that a fault left."""

    strategy: StrategySpec
    shards: Sequence[Shard]
    timeout_s: float
    place: Workplace

    def resume(self, acked_step: int, steps: Sequence[int], then_save: bool = True) -> Judgement:
        """Return the verdict. ``steps`` are those that were passed to ``save``: no other can count.

        Raises ``NotToBlameError`` if the job fails through no fault of the strategy or its files.
        """
        for _ in range(_STARTS if acked_step == NOTHING_ACKED else 1):
            judgement, stage, error = self._restart(acked_step, steps, then_save)
            if stage != _LOAD or not error or error.symptoms.hung:
                break
        if error:

            def fails_again() -> bool:
                # The failed job may have saved one more step, which the second may then load.
                second = self._restart(acked_step, range(max(steps) + 2), then_save)
                # It may fail in another way, since the first can have moved the damaged file aside.
                return second.judgement.verdict.unsafe

            self.place.check(stage, error, fails_again, writing=stage == _NEXT_SAVE)
        return judgement

    def _restart(self, acked_step: int, steps: Sequence[int], then_save: bool) -> _Restart:
        ranks, timeout_s = len(self.shards), self.timeout_s
        judgement, stage, failure = None, _LOAD, None
        # A job nearly always loads the step that was acknowledged, or else the last that was begun.
        likely = {max(acked_step + 1, min(steps)), max(steps) + 1} if then_save else set()
        ready = ready_banks(tuple(shard.bank for shard in self.shards), likely)
        be_rank = partial(self._be_rank, steps=steps, ready=ready)
        try:
            with forked_group(ranks, be_rank, timeout_s) as group:
                judgement = _judge_start(acked_step, group.receive(timeout_s))
                if judgement.verdict.unsafe or not then_save:
                    return _Restart(judgement, stage)
                # A job that found no checkpoint begins again with its first step.
                loaded_step = judgement.loaded_step
                next_step = min(steps) if loaded_step is None else loaded_step + 1
                stage = _NEXT_SAVE
                group.send(next_step)
                group.receive(timeout_s)
                stage = "the load after the next save"
                again = group.receive(timeout_s) if self.strategy.stateless else None
            after = judge_loaded(next_step, again) if again else self._judge_reload(next_step)
            if after.verdict is Verdict.INTACT:
                return _Restart(judgement, stage)
            trouble = f"{stage} did not return it: {after.detail}"
        except ChildError as error:
            trouble, failure = f"{stage} {error}", error
        except BrokenPipeError:
            trouble = f"the process died before {stage}"
        if judgement is None and acked_step == NOTHING_ACKED:
            never = Judgement(Verdict.STUCK, detail=f"the job cannot start again: {trouble}")
            return _Restart(never, stage, failure)
        if judgement is None:
            return _Restart(Judgement(Verdict.LOST, acked_step, None, trouble), stage, failure)
        stuck = Judgement(Verdict.STUCK, acked_step, judgement.loaded_step, trouble)
        return _Restart(stuck, stage, failure)

    def _judge_reload(self, step: int) -> Judgement:
        """Load the next save in new processes, unless the very same files have passed that before."""
        digest = contents_digest(self.place.directory)
        banks = tuple((shard.bank, shard.directory) for shard in self.shards)
        key = self.strategy.build, banks, step, digest
        if key in _RELOADS:
            return Judgement(Verdict.INTACT, step, step)
        loaded = call_group(len(self.shards), partial(self._reload, step=step), self.timeout_s)
        judgement = judge_loaded(step, loaded)
        if digest and judgement.verdict is Verdict.INTACT:
            _RELOADS.add(key)
        return judgement

    def _be_rank(
        self, channel: Channel, rank: int, steps: Sequence[int], ready: Mapping[int, list[Bank]]
    ) -> None:
        """Load, and when told to, train a step and save it over whatever the crash left."""
        strategy = self._build(rank)
        channel.send(self._load(strategy, rank, steps))
        next_step = channel.receive()
        self._save(strategy, rank, next_step, ready.get(next_step))
        barrier()
        channel.send("saved")
        if self.strategy.stateless:
            # Such a strategy remembers nothing, so the last load needs no process of its own.
            del strategy
            channel.send(self._reload(rank, next_step))
            channel.receive()  # It waits to be killed, since another rank may need its connection.

    def _build(self, rank: int) -> Strategy:
        return self.strategy.build(self.shards[rank].directory, self.shards[rank].bank.layout)

    def _load(self, strategy: Strategy, rank: int, steps: Sequence[int]) -> Loaded | None:
        state = strategy.load()
        return None if state is None else self.shards[rank].fingerprint.identify(state, steps)

    def _save(self, strategy: Strategy, rank: int, step: int, ready: list[Bank] | None) -> None:
        with harness_work("make the tensors"):
            bank = ready[rank] if ready else bank_at(self.shards[rank].bank, step)
        wait_for_acknowledgement(strategy.save(bank.state, step))

    def _reload(self, rank: int, step: int) -> Loaded | None:
        return self._load(self._build(rank), rank, range(max(step - _EARLIER_STEPS, 0), step + 1))
