"""Takes timed turns with all ranks. Rank 0 chooses each turn, and tells the others."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

from durabench.records.schema import Record, Timing
from durabench.runs import run_timings
from durabench.runs.carried import Carried
from durabench.runs.plan import Plan
from durabench.runs.watcher import Watcher
from durabench.system.processes.teams import Team, local_team


@dataclass(frozen=True)
class Turn:
    """One measurement: a candidate's save and load, or else a baseline on its storage."""

    #: The candidate's index among the plan's.
    index: int
    round: int = 0
    #: For a baseline, its I/O mode.
    baseline: str = ""
    #: The candidate saves without a pause, outside the rounds.
    sustained: bool = False


@dataclass(frozen=True)
class TurnCost:
    """How long a turn takes, and how much of that is the save and the load that it records."""

    whole_s: float
    timed_s: float = 0


def baseline_turns(plan: Plan) -> list[Turn]:
    first_on = {c.storage: index for index, c in reversed(list(enumerate(plan.candidates)))}
    return [
        Turn(index, baseline=io_mode)
        for index in sorted(first_on.values())
        if not (storage := plan.candidates[index].storage).unavailable
        for io_mode in run_timings.baseline_modes(storage)
    ]


def follow(plan: Plan, team: Team) -> None:
    """Do the part of any rank but 0, which is to share in each turn and to record nothing."""
    carried = Carried(plan)
    while turn := team.gather(None)[0]:
        list(_records_of(turn, plan, team, carried, Watcher()))


class TurnTaker:
    """Rank 0's side. It remembers what each turn cost."""

    def __init__(
        self, plan: Plan, team: Team, store: Callable[[Record], object], watcher: Watcher
    ) -> None:
        self._plan, self._team, self._store, self._watcher = plan, team, store, watcher
        self._carried = Carried(plan)
        self.costs: dict[Turn, TurnCost] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._carried.keep_only(())

    def take(self, title: str, turns: Sequence[Turn]) -> None:
        if not turns:
            return
        self._carried.keep_only({t.index for t in turns if not (t.baseline or t.sustained)})
        with self._all_ranks() as team:
            for turn in self._watcher.each(title, turns, self._name):
                team.gather(turn)
                began_s, timed_s = time.monotonic(), 0.0
                for record in _records_of(turn, self._plan, team, self._carried, self._watcher):
                    self._store(record)
                    if isinstance(record, Timing):
                        timed_s += record.durable_s + (record.restore_s or 0)
                self.costs[turn] = TurnCost(time.monotonic() - began_s, timed_s)

    def dismiss(self) -> None:
        """Remove what waits for a further turn, and tell torchrun's other ranks that none is left."""
        self._carried.keep_only(())
        self._team.gather(None)

    @contextmanager
    def _all_ranks(self) -> Iterator[Team]:
        if self._plan.ranks.total > self._team.size:
            with local_team(self._plan.ranks.total, partial(follow, self._plan)) as local:
                yield local
        else:
            yield self._team

    def _name(self, turn: Turn) -> str:
        candidate = self._plan.candidates[turn.index]
        name = str(candidate)
        if turn.baseline:
            name = f"raw {turn.baseline} on {candidate.storage.target.name}"
        return name if turn.sustained else f"round {turn.round}: {name}"


def _records_of(
    turn: Turn, plan: Plan, team: Team, carried: Carried, watcher: Watcher
) -> Iterable[Record]:
    settings, candidate = plan.timing, plan.strategy_candidates[turn.index]
    assert settings
    if turn.baseline:
        storage = candidate.storage
        return run_timings.time_baseline(settings, team, storage, turn.baseline, turn.round)
    if turn.sustained:
        return run_timings.time_sustained(settings, team, candidate, watcher)
    return run_timings.time_save(plan, team, turn.index, turn.round, carried)
