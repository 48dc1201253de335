"""Chooses which of the model's crash states to try, and in what order.

A state is a *cut*, which is the number of operations that had happened, and the damage done to what was
not yet durable there. The required states are those of the search's moments. The optional ones are a
seeded sample of the rest.

Each state has a cost, and the cheapest are tried first. The cost adds up how unlikely the cut is to show
a loss, how unlikely the damage is to, and how many similar cuts come earlier. The last of these keeps
one save's many files from crowding out the next save's rename.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from durabench.engines.model import damage, moments
from durabench.engines.model.losses import Losses
from durabench.engines.model.persistence import History
from durabench.engines.model.promises import Promises
from durabench.engines.model.states import ModelledState, fingerprint, tree
from durabench.engines.model.trace import CallTrace, Flush, Operation, Print
from durabench.system.processes import waits

KILL_BOUND = (
    "a kill after every change and acknowledgement, and inside the writes; "
    "of many like writes, the first, the middle and the last"
)
POWER_CUT_BOUND = (
    "a power cut at every acknowledgement, flush and change of name, with every combination of "
    "the unflushed changes where they are few, and otherwise each lost alone and each kept alone"
)

#: What a cut costs if it is less likely than others to show a loss, and a kill inside a write.
_DULL_CUT, _INSIDE_WRITE = 1.0, 0.5
#: Optional states are planned at so many cuts, and no more than so many are kept.
_OPTIONAL_KILL_CUTS, _OPTIONAL_POWER_CUTS, _MOST_OPTIONAL = 100, 24, 400
#: Planning reads each pending change once for each state. Moments beyond this allowance of readings
#: get no states, so that a search of a vast trace can still find a failure, though it cannot pass.
_PLANNING_READINGS = 30_000_000
#: Comparing states reads each of their paths. Those beyond this allowance are all taken to differ.
_COMPARED_PATHS = 500_000
_DIGITS = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class StatePlan:
    """The states to try in order, each with whether it is required."""

    states: dict[ModelledState, bool]
    bound: str
    #: The states that were left out as the same as one of these. A cut with no states counts as one.
    same: int
    #: The moments that a vast trace left no room for.
    unplanned: int = 0


class _Ranked(NamedTuple):
    """A state with its cost."""

    cost: float
    state: ModelledState
    required: bool = False


def kills(history: History, promises: Promises, seed: int) -> StatePlan:
    trace, chance = history.trace, random.Random(seed)
    chosen, cuts = moments.for_kills(history, promises), moments.cuts_in_focus(history, promises)
    # A kill after a flush or a line of output leaves the same files as one before it.
    dull = {cut for cut in cuts if _follows_no_change(trace, cut)}
    ranked = []
    for cost, cut in _ranked_cuts(trace, chosen.between | chosen.inside, dull, chance):
        if cut in chosen.between:
            ranked.append(_Ranked(cost, ModelledState(cut), required=True))
        if cut in chosen.inside and (torn := damage.torn(history, cut)):
            ranked.append(_Ranked(cost + _INSIDE_WRITE, ModelledState(cut, fates=(torn,)), True))
    for cost, cut in _ranked_cuts(trace, _some(cuts, _OPTIONAL_KILL_CUTS, chance), dull, chance):
        ranked.append(_Ranked(cost, ModelledState(cut)))
        if torn := damage.torn(history, cut, chance):
            ranked.append(_Ranked(cost + _INSIDE_WRITE, ModelledState(cut, fates=(torn,))))
    states, same = _distinct(history, promises, ranked, cuts)
    return StatePlan(states, KILL_BOUND, same)


def power_cuts(history: History, promises: Promises, seed: int) -> StatePlan:
    trace, chance = history.trace, random.Random(seed)
    chosen = moments.for_power_cuts(history, promises)
    cuts = moments.cuts_in_focus(history, promises)
    ranked: list[_Ranked] = []
    readings, unplanned = 0, set()
    dull = chosen.passing | {trace.start}
    for cost, cut in _ranked_cuts(trace, chosen.decisive | chosen.passing, dull, chance):
        if readings > _PLANNING_READINGS:
            unplanned.add(cut)
            continue
        losses = Losses(history, cut)
        for more, state in losses.required() if cut in chosen.decisive else losses.in_order():
            waits.tick()
            ranked.append(_Ranked(cost + more, state, required=True))
            readings += len(losses.names) + len(losses.files)
    half = _OPTIONAL_POWER_CUTS // 2
    sampled = {*_some(sorted(chosen.decisive), half, chance), *_some(cuts, half, chance)}
    for cost, cut in _ranked_cuts(trace, sampled - unplanned, sampled - chosen.decisive, chance):
        for more, state in Losses(history, cut).optional(chance):
            waits.tick()
            ranked.append(_Ranked(cost + more, state))
    states, same = _distinct(history, promises, ranked, set(cuts) - unplanned)
    return StatePlan(states, POWER_CUT_BOUND, same, len(unplanned))


def _some(cuts: list[int], count: int, chance: random.Random) -> list[int]:
    return chance.sample(cuts, min(len(cuts), count))


def _distinct(
    history: History, promises: Promises, ranked: list[_Ranked], cuts: Collection[int]
) -> tuple[dict[ModelledState, bool], int]:
    """Put the states in order, less any with the same files and promise as an earlier one.

    Also return how many were left out. The finished run comes first, because if that fails, the fault
    is not to blame for the others.
    """
    end = len(history.trace.steps)
    ordered = {ModelledState(end): True} if end in cuts else {}
    for entry in sorted(ranked, key=lambda entry: (not entry.required, entry.cost)):
        ordered.setdefault(entry.state, entry.required)
    states: dict[ModelledState, bool] = {}
    seen: set[tuple[bytes, int]] = set()
    same = len(cuts) - len({state.cut for state in ordered})
    compared_paths = optional = 0
    for state, required in ordered.items():
        waits.tick()
        if not required and optional == _MOST_OPTIONAL:
            break
        if compared_paths < _COMPARED_PATHS:
            items = tree(history, state)
            compared_paths += len(items)
            key = fingerprint(items), promises.at(state.cut).first_cut
            if key in seen:
                same += 1
                continue
            seen.add(key)
        states[state] = required
        optional += not required
    return states, same


def around(trace: CallTrace, cut: int) -> tuple[Operation | None, Operation | None]:
    """Return the run's operations just before and just after the cut."""
    before = trace.steps[cut - 1] if cut > trace.start else None
    return before, trace.steps[cut] if cut < len(trace.steps) else None


def _follows_no_change(trace: CallTrace, cut: int) -> bool:
    return cut == trace.start or isinstance(trace.steps[cut - 1].change, Flush | Print)


def _ranked_cuts(
    trace: CallTrace, cuts: Iterable[int], dull: Collection[int], chance: random.Random
) -> list[tuple[float, int]]:
    """Return the cuts with their costs, the cheapest first, and of equals the latest.

    Cuts are similar if they lie between the same calls, on names that differ only in their digits. The
    cost rises by one each time that the number of similar cuts doubles.
    """
    shuffled = sorted(cuts)
    chance.shuffle(shuffled)
    similar: Counter[object] = Counter()
    ranked = []
    for cut in shuffled:
        kind = tuple(
            operation and (operation.call, _DIGITS.sub("", " ".join(operation.paths)))
            for operation in around(trace, cut)
        )
        similar[kind] += 1
        ranked.append((math.log2(similar[kind]) + (_DULL_CUT if cut in dull else 0), cut))
    return sorted(ranked, key=lambda pair: (pair[0], -pair[1]))
