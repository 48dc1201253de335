"""How many rounds an adaptive run can afford, and which of them have baselines."""

from collections.abc import Iterable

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


def affords(plan: Plan, run: TurnCost) -> bool:
    """Whether a whole run of this cost keeps to the budget."""
    targets = len({candidate.storage for candidate in plan.candidates})
    return run.whole_s <= _TIMES_TIMED * run.timed_s + targets * _SEARCHES_S - _RESERVE_S
