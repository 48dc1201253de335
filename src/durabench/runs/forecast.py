"""How long a whole run should take. An adaptive run replaces these guesses after its first round."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace

from durabench.records.speed.standings import FEWEST_TO_DECIDE, FIRST_ROUNDS
from durabench.records.verdicts import Fault
from durabench.runs import estimate, round_budget
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.carried import can_carry
from durabench.runs.plan import Plan
from durabench.runs.turns import Turn, TurnCost, baseline_turns

#: Where no trial write was made, the storage is supposed to be this fast.
ASSUMED_RAW_BYTES_PER_S = 1e9
#: Serializing through the page cache adds the time of a pass at this speed to a save or a load.
_COPYING_BYTES_PER_S = 1.7e9
#: Making the bank, verifying it and deleting its files take as long as a pass at this speed.
_HARNESS_BYTES_PER_S = 1.7e9
#: However small the bank is, a turn takes this long to start its processes and flush its directory.
_TURN_S = 0.1
#: A kill at full size takes about as long as so many saves and loads.
_KILL_PASSES = 5
#: Close rivals usually take about so many rounds to be ranked or shown to tie.
_USUAL_ROUNDS = 10
#: The leader of a measure, and its runner-up, are at most about so many strategies in all.
_USUAL_CONTENDERS = 3
#: On each target, one strategy stalls least and one is durable soonest.
_LEADERS = 2
#: Until its control run has found them, a strategy's further scenarios add this share to its searches.
_SCENARIOS = 0.5


def plan_s(plan: Plan) -> float:
    """Return the time of a run that has measured nothing yet."""
    candidates, settings = plan.strategy_candidates, plan.searches
    surveys_s = sum(estimate.survey_s(candidate, settings) for candidate in candidates)
    if not (plan.timing and plan.timing.adaptive):
        searches_s = sum(_searches_s(plan, c, f) for c in candidates for f in settings.faults)
        return surveys_s + searches_s + fixed_timing_s(plan)
    hopeful = [n for n, c in enumerate(candidates) if estimate.may_be_safe(c, settings)]
    contenders = (hopeful or range(len(candidates)))[-_USUAL_CONTENDERS:]
    return adaptive_s(plan, _assumed_costs(plan), contenders, TurnCost(surveys_s), rounds_done=0)


def fixed_timing_s(plan: Plan) -> float:
    """Return the time for all that a run with a set number of rounds does at the bank's full size."""
    if not (timing := plan.timing):
        return 0
    costs = _assumed_costs(plan)
    rounds = round_budget.total(_rounds(plan, costs, 0, timing.rounds))
    return rounds.whole_s + kills_s(plan, costs, range(len(plan.candidates))) + _sustained_s(plan)


def adaptive_s(
    plan: Plan,
    costs: Mapping[Turn, TurnCost],
    contenders: Collection[int],
    spent: TurnCost,
    rounds_done: int,
) -> float:
    """Return the time of a whole adaptive run.

    ``costs`` are those of the first round's turns, and ``contenders`` are indices of candidates.
    ``spent`` is all that the run has taken so far, which includes no search.
    """
    first = _rounds(plan, costs, rounds_done, FIRST_ROUNDS)
    targets = {plan.candidates[index].storage for index in contenders}
    fastest = sorted(contenders, key=lambda index: costs[Turn(index)].timed_s)
    needed_s, put_off_s = kills_s(plan, costs, fastest[: _LEADERS * len(targets)]), 0.0
    for candidate, fault in itertools.product(plan.strategy_candidates, plan.searches.faults):
        hopeful = estimate.may_be_safe(candidate, plan.searches)
        if not hopeful and round_budget.can_wait(plan, candidate, fault):
            put_off_s += _searches_s(plan, candidate, fault)
        else:
            needed_s += _searches_s(plan, candidate, fault)
    run = round_budget.total([spent, *first, TurnCost(needed_s)])
    further = [_carried_on(plan, Turn(index), costs[Turn(index)]) for index in contenders]
    rounds = _USUAL_ROUNDS if len(contenders) > len(targets) else FEWEST_TO_DECIDE
    for number in range(FIRST_ROUNDS + 1, rounds + 1):
        longer = round_budget.total([run, *further])
        if number > FEWEST_TO_DECIDE and not round_budget.affords(plan, longer):
            break
        run = longer
    put_off_s = min(put_off_s, max(round_budget.spare_s(plan, run), 0))
    return run.whole_s + put_off_s + _sustained_s(plan)


def _searches_s(plan: Plan, candidate: StrategyCandidate, fault: Fault) -> float:
    unseen = 0 if candidate.pace else _SCENARIOS
    return (1 + unseen) * estimate.searches_s(candidate, fault, plan.searches)


def _assumed_costs(plan: Plan) -> dict[Turn, TurnCost]:
    assert plan.timing
    size_bytes, costs = plan.timing.bank.size_bytes, {}
    for turn in [*baseline_turns(plan), *map(Turn, range(len(plan.candidates)))]:
        candidate = plan.strategy_candidates[turn.index]
        raw = plan.raw_bytes_per_s.get(candidate.storage.directory, ASSUMED_RAW_BYTES_PER_S)
        # Only durabench's own writer and the direct baseline go round the page cache.
        own_writer = candidate.strategy.snippet and not candidate.strategy.stateless
        direct = turn.baseline == "direct" if turn.baseline else own_writer
        pass_s = size_bytes / raw + (0 if direct else size_bytes / _COPYING_BYTES_PER_S)
        passes, timed = (1, 0) if turn.baseline else (candidate.strategy.keeps + 2, 2)
        costs[turn] = TurnCost(passes * pass_s + _harness_s(plan), timed * pass_s)
    return costs


def _harness_s(plan: Plan) -> float:
    assert plan.timing
    return _TURN_S + plan.timing.bank.size_bytes / _HARNESS_BYTES_PER_S


def _rounds(plan: Plan, costs: Mapping[Turn, TurnCost], done: int, last: int) -> list[TurnCost]:
    """Return the cost of each turn that is left, up to the end of the round ``last``."""
    turns = (last - done) * [_carried_on(plan, turn, cost) for turn, cost in costs.items()]
    if done:
        return turns
    # One turn on each target has to make the first old checkpoints.
    making_s = {
        plan.candidates[turn.index].storage: cost.whole_s - _carried_on(plan, turn, cost).whole_s
        for turn, cost in costs.items()
        if not turn.baseline and can_carry(plan, plan.strategy_candidates[turn.index])
    }
    return [*turns, TurnCost(sum(making_s.values()))]


def _carried_on(plan: Plan, turn: Turn, first: TurnCost) -> TurnCost:
    """Return the cost of a later turn, which makes no old checkpoints if it can use another turn's."""
    candidate = plan.strategy_candidates[turn.index]
    if turn.baseline or not can_carry(plan, candidate):
        return first
    return replace(first, whole_s=min(first.whole_s, first.timed_s + _harness_s(plan)))


def kills_s(plan: Plan, costs: Mapping[Turn, TurnCost], indices: Collection[int]) -> float:
    """Return the time to kill these candidates at full size."""
    assert plan.timing
    return plan.timing.kills * sum(_KILL_PASSES * costs[Turn(n)].timed_s / 2 for n in indices)


def _sustained_s(plan: Plan) -> float:
    timing, candidates = plan.timing, plan.strategy_candidates
    assert timing
    return sum(timing.sustain_s for c in candidates if c.strategy.name in timing.sustained)
