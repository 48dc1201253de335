"""An adaptive run, which spends its rounds and its crash states where they decide something.

Every strategy gets its first rounds and its searches. Only those that might then be recommended are timed
further, and only the leaders are killed at full size. docs/internals/timing.md explains when that ends.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from durabench.records.cells import Row
from durabench.records.prospects import beyond_recommending
from durabench.records.speed.standings import FEWEST_TO_DECIDE, FIRST_ROUNDS, MOST_ROUNDS
from durabench.records.verdicts import Fault, Verdict
from durabench.runs import estimate, forecast, round_budget
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.contest import Contest, contest, eligible
from durabench.runs.ledger import Ledger
from durabench.runs.plan import Plan
from durabench.runs.run_faults import FaultRunner
from durabench.runs.turns import Turn, TurnCost, TurnTaker, baseline_turns
from durabench.runs.watcher import Watcher
from durabench.subjects.judgement import Judgement
from durabench.timing.order import shuffled

#: A very large bank can use up the budget alone. Searches that add under this share are made anyway.
_NEGLIGIBLE_SHARE = 0.05
_OUT_OF_TIME = Judgement(
    Verdict.UNTESTED,
    detail="The run's budget ended before this search, which came last because the strategy had "
    "failed already.",
)


class AdaptiveRun:
    """The rounds and the searches of candidates that have had their control runs."""

    def __init__(
        self,
        plan: Plan,
        candidates: Sequence[StrategyCandidate],
        ledger: Ledger,
        taker: TurnTaker,
        runner: FaultRunner,
        watcher: Watcher,
    ) -> None:
        self._plan, self._candidates, self._ledger = plan, list(candidates), ledger
        self._taker, self._runner, self._watcher = taker, runner, watcher
        self._rows = [Row.of(candidate.cell(candidate.storage)) for candidate in candidates]
        self._killed: set[int] = set()
        self._first_costs: dict[Turn, TurnCost] = {}

    def carry_out(self) -> None:
        for number in range(1, FIRST_ROUNDS + 1):
            self._take("Timing", [*self._saves(), *baseline_turns(self._plan)], number)
            if number == 1:
                self._first_costs = {replace(t, round=0): c for t, c in self._taker.costs.items()}
                self._ledger.estimate(self._left_s(rounds_done=1), "the first round")
        put_off = self._search()
        # Code that is not durabench's own may take another path at full size, however slow it is.
        self._kill([n for n, c in enumerate(self._candidates) if not c.strategy.snippet])
        self._decide()
        self._search_if_affordable(put_off)

    def _search(self) -> dict[Fault, list[StrategyCandidate]]:
        """Make the searches that can decide something, and return the others.

        Power cuts come first, because they rule out the most.
        """
        settings, candidates = self._plan.searches, self._to_search()
        faults = sorted(settings.faults, key=lambda fault: fault is not Fault.POWER_CUT)
        later_s, put_off = self._left_s(FIRST_ROUNDS), {}
        for fault in faults:
            safety, now, later = self._ledger.safety(), [], []
            for row, candidate in zip(self._rows, candidates, strict=True):
                can_wait = round_budget.can_wait(self._plan, candidate, fault)
                if can_wait and beyond_recommending(row, safety):
                    later.append(replace(candidate, bound_only=True))
                else:
                    now.append(candidate)
            later_s -= sum(estimate.searches_s(candidate, fault, settings) for candidate in now)
            self._runner.crash_all(now, max(later_s, 0), [fault])
            put_off[fault] = later
        return put_off

    def _search_if_affordable(self, put_off: dict[Fault, list[StrategyCandidate]]) -> None:
        search_s = partial(estimate.searches_s, settings=self._plan.searches)
        all_s = sum(search_s(c, fault) for fault, candidates in put_off.items() for c in candidates)
        negligible = all_s < _NEGLIGIBLE_SHARE * self._ledger.elapsed_s
        for fault, candidates in put_off.items():
            for candidate in self._watcher.each(f"Fault: {fault}, of the unsafe", candidates):
                run = round_budget.total([self._spent(), TurnCost(search_s(candidate, fault))])
                reason = candidate.skip_reason
                if not (negligible or round_budget.affords(self._plan, run)):
                    reason = reason or _OUT_OF_TIME
                self._runner.crash(replace(candidate, skip_reason=reason), fault)

    def _take(self, title: str, turns: list[Turn], number: int) -> None:
        order = shuffled(turns, number, self._plan.searches.seed)
        self._taker.take(title, [replace(turn, round=number) for turn in order])

    def _saves(self, rows: set[Row] | None = None) -> list[Turn]:
        """Return a turn for each candidate that can be timed, or for those with these rows.

        A strategy is timed on all targets or on none, since it is what the targets are ranked by.
        """
        codes = {row.code for row in (self._rows if rows is None else rows)}
        failed = {
            t.index for t, cost in self._taker.costs.items() if not (t.baseline or cost.timed_s)
        }
        return [
            Turn(index)
            for index, candidate in enumerate(self._candidates)
            if self._rows[index].code in codes and not (candidate.skip_reason or index in failed)
        ]

    def _decide(self) -> None:
        """Time the contenders, and kill the leaders at full size. One that fails makes way for others."""
        number = FIRST_ROUNDS + 1
        while True:
            while number <= MOST_ROUNDS and (turns := self._deciding_turns(number)):
                self._take("Timing to decide", turns, number)
                number += 1
            if not self._kill(self._indices(self._contest().leaders)):
                return

    def _deciding_turns(self, number: int) -> list[Turn]:
        """Return the turns of a further round, or none if all is decided or the budget has ended."""
        found = self._contest()
        if not (turns := self._saves(found.undecided)):
            return []
        if number % round_budget.BASELINE_PERIOD == 0:
            turns += baseline_turns(self._plan)
        unkilled = set(self._indices(found.leaders)) - self._killed
        kills = TurnCost(forecast.kills_s(self._plan, self._first_costs, unkilled))
        run = round_budget.total([self._spent(), *map(self._last_cost, turns), kills])
        # Without its fewest rounds a contender has no interval at all, so the budget does not cut those.
        # A rival that comes back later has to fit in it.
        owed = (
            found.barely_timed if number <= FEWEST_TO_DECIDE else found.barely_timed & found.leaders
        )
        return turns if self._saves(set(owed)) or round_budget.affords(self._plan, run) else []

    def _contest(self) -> Contest:
        return contest(self._ledger.timings, partial(eligible, safety=self._ledger.safety()))

    def _indices(self, rows: frozenset[Row]) -> list[int]:
        return [index for index, row in enumerate(self._rows) if row in rows]

    def _kill(self, indices: list[int]) -> bool:
        """Return whether any of them had yet to be killed at full size."""
        assert self._plan.timing
        fresh = [index for index in indices if index not in self._killed]
        self._killed.update(fresh)
        self._runner.kill_all_at_full_size([self._candidates[n] for n in fresh], self._plan.timing)
        return bool(fresh)

    def _expected_contenders(self) -> frozenset[Row]:
        """Return the contenders as they will be if the searches find only what is expected."""
        pairs = zip(self._rows, self._candidates, strict=True)
        hopeful = {row for row, c in pairs if estimate.may_be_safe(c, self._plan.searches)}
        found = contest(
            self._ledger.timings, lambda rows: [r for r in rows if r in hopeful] or rows
        )
        return found.contenders

    def _to_search(self) -> list[StrategyCandidate]:
        """Optional states decide nothing about a proven strategy that is too slow to be recommended.

        One that is expected to fail keeps them. If its bound should pass, they are the only other doubt.
        """
        contenders, settings = self._expected_contenders(), self._plan.searches
        return [
            replace(c, bound_only=c.strategy.proven and row not in contenders)
            if estimate.may_be_safe(c, settings)
            else c
            for row, c in zip(self._rows, self._candidates, strict=True)
        ]

    def _spent(self) -> TurnCost:
        timed_s = round_budget.total(self._taker.costs.values()).timed_s
        return TurnCost(self._ledger.elapsed_s, timed_s)

    def _last_cost(self, turn: Turn) -> TurnCost:
        return {replace(t, round=0): cost for t, cost in self._taker.costs.items()}[turn]

    def _left_s(self, rounds_done: int) -> float:
        """Estimate all that is left, while the searches are yet to come."""
        contenders = [turn.index for turn in self._saves(set(self._expected_contenders()))]
        plan, spent = replace(self._plan, candidates=tuple(self._to_search())), self._spent()
        whole_s = forecast.adaptive_s(plan, self._first_costs, contenders, spent, rounds_done)
        return whole_s - spent.whole_s
