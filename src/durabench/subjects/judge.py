"""The one judge: runs the real loader on a crash state, in a fresh process, and gives the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from durabench.banks.bank import Bank
from durabench.banks.fingerprint import Fingerprint, Loaded
from durabench.banks.spec import BankSpec
from durabench.records.verdicts import Verdict
from durabench.strategies.contract import Strategy, StrategySpec, wait_for_acknowledgement
from durabench.subjects.subject import Judgement
from durabench.system.processes.children import Channel, ChildError
from durabench.system.processes.groups import barrier, call_group, forked_group


def as_one(shards: Sequence[Loaded | None]) -> Loaded | None:
    """Every rank's shard, as one checkpoint."""
    loaded = {rank: shard for rank, shard in enumerate(shards) if shard}
    if wrong := next((shard for shard in loaded.values() if shard.step is None), None):
        return wrong
    first_ranks = {shard.step: rank for rank, shard in reversed(loaded.items())}
    if len(first_ranks) > 1:
        steps = (f"rank {rank} has step {step}" for step, rank in reversed(first_ranks.items()))
        return Loaded(None, "the shards are of different steps: " + ", ".join(steps))
    return shards[0] if len(loaded) == len(shards) else None


def judgement_of(acked_step: int, loaded: Loaded | None) -> Judgement:
    if loaded is None:
        return Judgement(Verdict.LOST, acked_step, None, "load returned None")
    if loaded.step is None:
        return Judgement(Verdict.CORRUPT, acked_step, None, loaded.detail)
    if loaded.step < acked_step:
        detail = f"loaded step {loaded.step}, but step {acked_step} was acknowledged"
        return Judgement(Verdict.ROLLED_BACK, acked_step, loaded.step, detail)
    return Judgement(Verdict.INTACT, acked_step, loaded.step)


def without_path(text: str, directory: Path) -> str:
    """Results are shared, and the scratch folder's name means nothing to their reader."""
    return text.replace(str(directory), "{dir}")


@dataclass(frozen=True)
class Shard:
    """One rank's part of a crash state."""

    bank: BankSpec
    fingerprint: Fingerprint
    directory: Path


@dataclass(frozen=True)
class Judge:
    strategy: StrategySpec
    shards: Sequence[Shard]
    timeout_s: float

    def __call__(self, acked_step: int, steps: Sequence[int]) -> Judgement:
        """``steps`` are all that were passed to ``save``: no other can count."""
        ranks, timeout_s = len(self.shards), self.timeout_s
        judgement, stage = None, "load"
        try:
            with forked_group(ranks, partial(self._resume, steps=steps), timeout_s) as group:
                judgement = judgement_of(acked_step, as_one(group.receive(timeout_s)))
                if judgement.verdict is not Verdict.INTACT or judgement.loaded_step is None:
                    return judgement
                next_step, stage = judgement.loaded_step + 1, "the next save"
                group.send(next_step)
                group.receive(timeout_s)
                stage = "the load after the next save"
                again = group.receive(timeout_s) if self.strategy.stateless else None
            again = again or call_group(ranks, partial(self._reload, step=next_step), timeout_s)
            after = judgement_of(next_step, as_one(again))
            if after.verdict is Verdict.INTACT:
                return judgement
            trouble = f"{stage} did not return it: {after.detail}"
        except ChildError as error:
            trouble = f"{stage} {error}"
        except BrokenPipeError:
            trouble = f"the process died before {stage}"
        if judgement is None:
            return Judgement(Verdict.LOST, acked_step, None, trouble)
        return Judgement(Verdict.STUCK, acked_step, judgement.loaded_step, trouble)

    def _resume(self, channel: Channel, rank: int, steps: Sequence[int]) -> None:
        """What a restarted job does: load, train a step, and save it over whatever the crash left."""
        strategy = self._build(rank)
        channel.send(self._load(strategy, rank, steps))
        next_step = channel.receive()
        self._save(strategy, rank, next_step)
        barrier()
        channel.send("saved")
        if self.strategy.stateless:
            del strategy
            channel.send(self._reload(rank, next_step))
            channel.receive()  # Until we are killed: another rank may still need our connection.

    def _build(self, rank: int) -> Strategy:
        return self.strategy.build(self.shards[rank].directory, self.shards[rank].bank.layout)

    def _load(self, strategy: Strategy, rank: int, steps: Sequence[int]) -> Loaded | None:
        state = strategy.load()
        return None if state is None else self.shards[rank].fingerprint.identify(state, steps)

    def _save(self, strategy: Strategy, rank: int, step: int) -> None:
        bank = Bank(self.shards[rank].bank)
        bank.advance(step)
        wait_for_acknowledgement(strategy.save(bank.state, step))

    def _reload(self, rank: int, step: int) -> Loaded | None:
        return self._load(self._build(rank), rank, range(max(step - 2, 0), step + 1))
