"""What an adaptive run can afford, and what it does only if it can."""

from collections.abc import Iterable

from durabench.records.verdicts import Fault
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import Plan
from durabench.runs.turns import TurnCost

#: A run may take this many times the saves and loads that it records, and this long for each target.
_TIMES_TIMED, _SEARCHES_S = 1.5, 180.0
#: This much of that is left for the start-up, the report, and a last round that is slow.
_RESERVE_S = 15.0
#: After the first rounds, a baseline decides nothing. It is taken this often, to follow the disk's drift.
BASELINE_PERIOD = 8


def total(costs: Iterable[TurnCost]) -> TurnCost:
    costs = list(costs)
    return TurnCost(sum(cost.whole_s for cost in costs), sum(cost.timed_s for cost in costs))


def spare_s(plan: Plan, run: TurnCost) -> float:
    """Return what is left of the budget after a run of this cost, which may be less than nothing."""
    targets = len({candidate.storage for candidate in plan.candidates})
    return _TIMES_TIMED * run.timed_s + targets * _SEARCHES_S - _RESERVE_S - run.whole_s


def affords(plan: Plan, run: TurnCost) -> bool:
    return spare_s(plan, run) >= 0


def can_wait(plan: Plan, candidate: StrategyCandidate, fault: Fault) -> bool:
    """Whether this search of a candidate that has failed already may be left to the end of the run.

    durabench's own tests hold a proven strategy to these faults, so it is unlikely to fail again.
    """
    local = fault in (Fault.KILL, Fault.IO_ERROR)
    return local and candidate.strategy.proven and plan.searches.budget.is_default
