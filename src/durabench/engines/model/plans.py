"""Which crash states to try, the likeliest to show a loss first.

A state's cost is the sum of three things: how dull its moment is, how mild its damage is, and how many
like it come earlier. The last keeps one save's many writes from crowding out the next save's rename.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from durabench.engines.model.persistence import History
from durabench.engines.model.states import (
    PAGE_BYTES,
    FileDamage,
    Loss,
    ModelledState,
    Patch,
    fate,
    page,
    version,
)
from durabench.engines.model.trace import CallTrace, DirectoryChange, Flush, Operation, Print, Write

#: Planning a cut thoroughly reads every step, and plainly every naming. Each way has an allowance of
#: readings, so a long trace has fewer of its cuts planned, down to a floor.
_THOROUGH_READINGS, _FEWEST_THOROUGH_CUTS = 20_000, 12
_PLAIN_READINGS, _FEWEST_PLAIN_CUTS = 1_000_000, 200
#: At one cut, how many namings and files are singled out, and how many mixtures are drawn.
_SINGLED_NAMINGS, _SINGLED_FILES, _MIXTURES = 12, 6, 6
#: With no more namings pending than this, every subset of them is tried.
_EXHAUSTIVE_NAMINGS = 4
_DIGITS = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class Candidate:
    state: ModelledState
    #: Tried even after a search with no budget has had its usual number of states.
    essential: bool = False


@dataclass(frozen=True)
class StatePlan:
    candidates: list[Candidate]
    #: Cuts that a long trace left no room for, each of which has at least one state.
    unplanned: int = 0


def kills(history: History, seed: int) -> StatePlan:
    """A kill between every two steps, and inside every write that spans pages."""
    trace, chance = history.trace, random.Random(seed)
    ranked = []
    for cost, cut in _ranked_cuts(trace, chance, power_cut=False):
        ranked.append((cost, Candidate(ModelledState(cut), not _amid_writes(trace, cut))))
        if torn := _torn(history, cut, chance):
            ranked.append((cost + 0.5, Candidate(ModelledState(cut, fates=(torn,)))))
    return StatePlan(_in_order(trace, ranked))


def power_cuts(history: History, seed: int) -> StatePlan:
    trace, chance = history.trace, random.Random(seed)
    cuts = _ranked_cuts(trace, chance, power_cut=True)
    thorough = max(_FEWEST_THOROUGH_CUTS, _THOROUGH_READINGS // len(trace.steps))
    plain = max(_FEWEST_PLAIN_CUTS, _PLAIN_READINGS // len(history.namings))
    dullness = {cut: _dullness(trace, cut, power_cut=True) for _, cut in cuts}
    plain_cuts = set(sorted(dullness, key=dullness.__getitem__)[:plain])
    ranked = []
    for place, (cost, cut) in enumerate(cuts):
        if place < thorough or cut in plain_cuts:
            for mild, state in _damage(history, cut, chance, place < thorough):
                ranked.append((cost + mild, Candidate(state, dullness[cut] == 0 and mild < 1)))
    unplanned = len(cuts) - len({candidate.state.cut for _, candidate in ranked})
    return StatePlan(_in_order(trace, ranked), unplanned)


def _in_order(trace: CallTrace, ranked: list[tuple[float, Candidate]]) -> list[Candidate]:
    """The finished run comes first: if that fails, the fault is not to blame for the others."""
    ranked.sort(key=lambda pair: pair[0])
    states: dict[ModelledState, bool] = {ModelledState(len(trace.steps)): True}
    for _, candidate in ranked:
        states[candidate.state] = states.get(candidate.state, False) or candidate.essential
    return [Candidate(state, essential) for state, essential in states.items()]


def _around(trace: CallTrace, cut: int) -> tuple[Operation | None, Operation | None]:
    before = trace.steps[cut - 1] if cut > trace.start else None
    return before, trace.steps[cut] if cut < len(trace.steps) else None


def _amid_writes(trace: CallTrace, cut: int) -> bool:
    nodes = [s.change.node for s in _around(trace, cut) if s and isinstance(s.change, Write)]
    return len(nodes) == 2 and nodes[0] == nodes[1]


def _dullness(trace: CallTrace, cut: int, power_cut: bool) -> int:
    before, after = (step and step.change for step in _around(trace, cut))
    if before is None or _amid_writes(trace, cut):
        return 2 if power_cut else 1
    # A promise has just been made, or all that a flush is about to save is still at stake.
    promised = isinstance(before, Print) and not isinstance(after, Print)
    if power_cut:
        return 0 if after is None or promised or isinstance(after, Flush) else 1
    return 1 if isinstance(before, Flush | Print) else 0


def _ranked_cuts(
    trace: CallTrace, chance: random.Random, power_cut: bool
) -> list[tuple[float, int]]:
    cuts = list(range(trace.start, len(trace.steps) + 1))
    chance.shuffle(cuts)
    alike: Counter[object] = Counter()
    ranked = []
    for cut in cuts:
        kind = tuple(
            s and (s.call, _DIGITS.sub("", " ".join(s.paths))) for s in _around(trace, cut)
        )
        alike[kind] += 1
        ranked.append((_dullness(trace, cut, power_cut) + math.log2(alike[kind]), cut))
    return sorted(ranked, key=lambda pair: (pair[0], -pair[1]))


def _torn(history: History, cut: int, chance: random.Random) -> FileDamage | None:
    """The last step, if it is a write, stopped at a page boundary inside it."""
    write = history.trace.steps[cut - 1].change
    if cut <= history.trace.start or not isinstance(write, Write) or write.source_bytes is None:
        return None
    end_bytes = write.offset_bytes + write.size_bytes
    first_bytes = page(write.offset_bytes, 0).end_bytes
    if first_bytes >= end_bytes:
        return None
    stop_bytes = chance.randrange(first_bytes, end_bytes, PAGE_BYTES)
    size_bytes = max(history.sizes_before[cut - 1], stop_bytes)
    return FileDamage(write.node, cut, size_bytes, (Patch(stop_bytes, end_bytes, cut - 1),))


def _damage(
    history: History, cut: int, chance: random.Random, thorough: bool
) -> Iterator[tuple[float, ModelledState]]:
    """The states at one cut, each with how mild it is."""
    namings = history.pending(history.namings, cut)
    yield 0.0, ModelledState(cut, others="holed")
    yield 0.1, ModelledState(cut, tuple(namings), others="missing")
    yield 0.2, ModelledState(cut, others="missing")
    removals = [index for index in namings if _only_removes(history.namings[index])]
    yield 0.3, ModelledState(cut, history.keeping(namings, removals))
    if not thorough:
        return
    yield 1.0, ModelledState(cut)
    yield 1.0, ModelledState(cut, others="zeroed")
    yield 1.0, ModelledState(cut, tuple(namings))
    yield from _naming_damage(history, cut, namings, chance)
    edits = history.pending_edits(cut)
    latest_last = sorted(edits, key=lambda node: edits[node][-1])
    for place, node in enumerate(_some(latest_last, _SINGLED_FILES, chance)):
        for mild, chosen in _file_damage(history, node, cut, edits[node], chance):
            yield mild + place / 4, ModelledState(cut, fates=(chosen,))
            if len(edits) > 1:
                yield mild + place / 4 + 1, ModelledState(cut, fates=(chosen,), others="missing")
    for draw in range(_MIXTURES if namings or edits else 0):
        undone = history.undoing(namings, [i for i in namings if chance.random() < 0.3])
        nodes = _some(latest_last, _SINGLED_FILES, chance)
        fates = tuple(_any_fate(history, node, cut, edits[node], chance) for node in nodes)
        yield 2.5 + draw / 2, ModelledState(cut, undone, fates)


def _only_removes(naming: DirectoryChange) -> bool:
    return all(entry.node is None for entry in naming.entries)


def _some(choices: list[int], count: int, chance: random.Random) -> list[int]:
    """The last few, latest first, and a draw from the rest."""
    latest, earlier = choices[: -count // 2 - 1 : -1], choices[: -count // 2]
    return latest + chance.sample(earlier, min(len(earlier), count - len(latest)))


def _naming_damage(
    history: History, cut: int, pending: list[int], chance: random.Random
) -> Iterator[tuple[float, ModelledState]]:
    for place, index in enumerate(_some(pending, _SINGLED_NAMINGS, chance)):
        yield 1 + place / 8, ModelledState(cut, history.undoing(pending, [index]))
        yield 1 + place / 8, ModelledState(cut, history.keeping(pending, [index]))
        later = tuple(other for other in pending if other >= index)
        yield 2 + place / 8, ModelledState(cut, later)
        yield 2 + place / 8, ModelledState(cut, later, others="missing")
    for bits in range(2 ** len(pending) if len(pending) <= _EXHAUSTIVE_NAMINGS else 0):
        undone = history.undoing(pending, [i for n, i in enumerate(pending) if bits >> n & 1])
        yield 2.5, ModelledState(cut, undone)
        yield 3.0, ModelledState(cut, undone, others="missing")


def _file_damage(
    history: History, node: int, cut: int, pending: list[int], chance: random.Random
) -> Iterator[tuple[float, FileDamage]]:
    losses: tuple[Loss, ...] = ("missing", "holed", "zeroed", "kept")
    for place, loss in enumerate(losses):
        yield 1 + place / 4, fate(history, node, cut, loss)
    # The first change alone is the truncation of a file that is being rewritten.
    yield 1.5, FileDamage(node, pending[0] + 1)
    yield 1.5, FileDamage(node, pending[len(pending) // 2])
    if pending[-1] == cut - 1 and (torn := _torn(history, cut, chance)):
        yield 1.5, torn
    edits = history.edits[node]
    writes = [(index, edit) for index in pending if isinstance(edit := edits[index], Write)]
    if writes:
        (first, head), (last, tail) = writes[0], writes[-1]
        yield 2.0, FileDamage(node, cut, None, (page(head.offset_bytes, first),))
        yield (
            2.0,
            FileDamage(node, cut, None, (page(tail.offset_bytes + tail.size_bytes - 1, last),)),
        )
        index, write = chance.choice(writes)
        lost = Patch(write.offset_bytes, write.offset_bytes + write.size_bytes, index)
        yield 2.0, FileDamage(node, cut, None, (lost,))
        yield 2.5, FileDamage(node, cut, version(history, node, cut, 0).size_bytes)


def _any_fate(
    history: History, node: int, cut: int, pending: list[int], chance: random.Random
) -> FileDamage:
    """Any version, at a size between two that the file has had, with pages from other versions."""
    versions = [*pending, cut]
    sizes = [version(history, node, cut, chance.choice(versions)).size_bytes for _ in range(2)]
    size_bytes = chance.choice([*sizes, chance.randint(min(sizes), max(sizes))])
    patches = []
    for _ in range(chance.randrange(3) if size_bytes else 0):
        first, last = sorted(page(chance.randrange(size_bytes), 0).start_bytes for _ in range(2))
        patches.append(Patch(first, last + PAGE_BYTES, chance.choice(versions)))
    return FileDamage(node, chance.choice(versions), size_bytes, tuple(patches))
