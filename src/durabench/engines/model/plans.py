"""Chooses which of the model's crash states to try, and in what order.

A state is a *cut*, which is the number of operations that had happened, and the damage done to what was
not yet durable there. Each state has a cost, and the cheapest are tried first. The cost adds up how
unlikely the cut is to show a loss, how unlikely the damage is to, and how many like cuts come earlier.
The last of these keeps one save's many writes from crowding out the next save's rename.

A cut is *decisive* if it follows an acknowledgement, precedes a flush or ends the run. Five blunt kinds
of damage at every decisive cut are required. All other power cuts are a seeded sample.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from durabench.engines.model.persistence import History
from durabench.engines.model.states import (
    PAGE_BYTES,
    FileDamage,
    Loss,
    ModelledState,
    Patch,
    damage_for,
    page_patch,
    version,
)
from durabench.engines.model.trace import CallTrace, DirectoryChange, Flush, Operation, Print, Write
from durabench.system.processes import waits

#: The costs of a cut: a decisive one, an ordinary one, and one inside a run of writes to one file.
_DECISIVE_CUT, _ORDINARY_CUT, _DULL_CUT = 0, 1, 2
#: The costs of damage. Blunt damage hits everything at once, and so shows most bugs. Single damage hits
#: one name or file, which shows a bug in their order. Fine damage hits one page, write or range of
#: names. A mixture is drawn at random.
_BLUNT, _SINGLE, _FINE, _MIXTURE = 0.0, 1.0, 2.0, 2.5
#: A torn or half-done change costs this much more than the whole one.
_PARTIAL = 0.5
#: Within one kind of damage, each item costs this much more than the one before, so that the kinds
#: take turns. The latest name or file comes first.
_NEXT_BLUNT, _NEXT_NAME, _NEXT_FILE, _NEXT_LOSS, _NEXT_MIXTURE = 0.1, 0.125, 0.25, 0.25, 0.5

#: Planning all damage at a cut reads every operation, and planning blunt damage reads every change of
#: name. Each has an allowance of such readings, so a long trace has fewer cuts planned, down to a floor.
_THOROUGH_READINGS, _FEWEST_THOROUGH_CUTS = 20_000, 12
_BLUNT_READINGS, _FEWEST_BLUNT_CUTS = 1_000_000, 200
#: At one cut, so many names and files are singled out, and so many mixtures are drawn.
_SINGLED_NAMES, _SINGLED_FILES, _MIXTURES = 12, 6, 6
#: A mixture undoes each change of name with this chance, and patches up to so many ranges of a file.
_CHANCE_UNDONE, _MOST_PATCHES = 0.3, 2
#: With no more changes of name pending than this, every subset of them is tried.
_ALL_SUBSETS_UP_TO = 4
_DIGITS = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class StatePlan:
    """The states to try in order, each with whether it is required."""

    states: dict[ModelledState, bool]
    #: The cuts that a long trace left no room for, and how many of those were decisive.
    unplanned: int = 0
    unplanned_required: int = 0


class _Ranked(NamedTuple):
    """A state with its cost."""

    cost: float
    state: ModelledState
    required: bool = False


def kills(history: History, seed: int) -> StatePlan:
    """Plan a kill between every two operations, and inside every write that spans pages.

    All are required but those inside a write, or inside a run of writes to one file.
    """
    trace, chance = history.trace, random.Random(seed)
    ranked = []
    for cost, cut in _ranked_cuts(trace, chance, power_cut=False):
        ranked.append(_Ranked(cost, ModelledState(cut), required=not _amid_writes(trace, cut)))
        if torn := _torn(history, cut, chance):
            ranked.append(_Ranked(cost + _PARTIAL, ModelledState(cut, fates=(torn,))))
    return StatePlan(_in_order(trace, ranked))


def power_cuts(history: History, seed: int) -> StatePlan:
    trace, chance = history.trace, random.Random(seed)
    cuts = _ranked_cuts(trace, chance, power_cut=True)
    thorough_count = max(_FEWEST_THOROUGH_CUTS, _THOROUGH_READINGS // len(trace.steps))
    blunt_count = max(_FEWEST_BLUNT_CUTS, _BLUNT_READINGS // len(history.directory_changes))
    cut_costs = {cut: _cut_cost(trace, cut, power_cut=True) for _, cut in cuts}
    decisive = {cut for cut, cost in cut_costs.items() if cost == _DECISIVE_CUT}
    blunt_cuts = set(sorted(cut_costs, key=cut_costs.__getitem__)[:blunt_count])
    ranked = []
    for place, (cost, cut) in enumerate(cuts):
        waits.tick()
        if place < thorough_count or cut in blunt_cuts:
            for more, state in _blunt_damage(history, cut):
                ranked.append(_Ranked(cost + more, state, required=cut in decisive))
        if place < thorough_count:
            ranked += (_Ranked(cost + more, state) for more, state in _damage(history, cut, chance))
    unplanned = cut_costs.keys() - {entry.state.cut for entry in ranked}
    return StatePlan(_in_order(trace, ranked), len(unplanned), len(unplanned & decisive))


def _in_order(trace: CallTrace, ranked: list[_Ranked]) -> dict[ModelledState, bool]:
    """The finished run comes first, because if that fails, the fault is not to blame for the others."""
    states = {ModelledState(len(trace.steps)): True}
    for entry in sorted(ranked, key=lambda entry: (not entry.required, entry.cost)):
        states.setdefault(entry.state, entry.required)
    return states


def _around(trace: CallTrace, cut: int) -> tuple[Operation | None, Operation | None]:
    """Return the run's operations just before and just after the cut."""
    before = trace.steps[cut - 1] if cut > trace.start else None
    return before, trace.steps[cut] if cut < len(trace.steps) else None


def _amid_writes(trace: CallTrace, cut: int) -> bool:
    before, after = (operation and operation.change for operation in _around(trace, cut))
    return isinstance(before, Write) and isinstance(after, Write) and before.node == after.node


def _cut_cost(trace: CallTrace, cut: int, power_cut: bool) -> int:
    before, after = (operation and operation.change for operation in _around(trace, cut))
    dull = before is None or _amid_writes(trace, cut)
    if not power_cut:
        # A kill after a flush or a line of output leaves the same files as one before it.
        return _ORDINARY_CUT if dull or isinstance(before, Flush | Print) else _DECISIVE_CUT
    if dull:
        return _DULL_CUT
    acknowledged = isinstance(before, Print) and not isinstance(after, Print)
    decisive = acknowledged or after is None or isinstance(after, Flush)
    return _DECISIVE_CUT if decisive else _ORDINARY_CUT


def _ranked_cuts(
    trace: CallTrace, chance: random.Random, power_cut: bool
) -> list[tuple[float, int]]:
    """Return every cut with its cost, the cheapest first, and of equals the latest.

    Cuts are alike if they lie between the same calls, on names that differ only in their digits. The
    cost rises by one each time that the number of like cuts doubles.
    """
    cuts = list(range(trace.start, len(trace.steps) + 1))
    chance.shuffle(cuts)
    alike: Counter[object] = Counter()
    ranked = []
    for cut in cuts:
        kind = tuple(
            operation and (operation.call, _DIGITS.sub("", " ".join(operation.paths)))
            for operation in _around(trace, cut)
        )
        alike[kind] += 1
        ranked.append((_cut_cost(trace, cut, power_cut) + math.log2(alike[kind]), cut))
    return sorted(ranked, key=lambda pair: (pair[0], -pair[1]))


def _torn(history: History, cut: int, chance: random.Random) -> FileDamage | None:
    """Return the last operation stopped at a page boundary, if it is a write that has one inside it."""
    write = history.trace.steps[cut - 1].change
    if cut <= history.trace.start or not isinstance(write, Write) or write.source_bytes is None:
        return None
    end_bytes = write.offset_bytes + write.size_bytes
    first_bytes = page_patch(write.offset_bytes, 0).end_bytes
    if first_bytes >= end_bytes:
        return None
    stop_bytes = chance.randrange(first_bytes, end_bytes, PAGE_BYTES)
    size_bytes = max(history.sizes_before[cut - 1], stop_bytes)
    return FileDamage(write.node, cut, size_bytes, (Patch(stop_bytes, end_bytes, cut - 1),))


_Costed = Iterator[tuple[float, ModelledState]]


def _blunt_damage(history: History, cut: int) -> _Costed:
    names = history.pending(history.directory_changes, cut)
    removals = [index for index in names if _only_removes(history.directory_changes[index])]
    page_missing_from_every_file = ModelledState(cut, others="holed")
    nothing_survives = ModelledState(cut, tuple(names), others="missing")
    names_without_data = ModelledState(cut, others="missing")
    deletions_alone = ModelledState(cut, history.keeping(names, removals))
    states = [page_missing_from_every_file, nothing_survives, names_without_data, deletions_alone]
    # The newest name is often a pointer, which may survive without the names that it points to.
    newest = [index for index in names if index not in removals][-1:]
    states.append(ModelledState(cut, history.keeping(names, newest)))
    for place, state in enumerate(states):
        yield _BLUNT + place * _NEXT_BLUNT, state


def _damage(history: History, cut: int, chance: random.Random) -> _Costed:
    """Yield the states at one cut beyond the blunt ones."""
    names, edits = history.pending(history.directory_changes, cut), history.pending_edits(cut)
    yield _SINGLE, ModelledState(cut)
    yield _SINGLE, ModelledState(cut, others="zeroed")
    yield _SINGLE, ModelledState(cut, tuple(names))
    yield from _name_damage(history, cut, names, chance)
    latest_last = sorted(edits, key=lambda node: edits[node][-1])
    for place, node in enumerate(_some(latest_last, _SINGLED_FILES, chance)):
        for cost, damage in _file_damage(history, node, cut, edits[node], chance):
            cost += place * _NEXT_FILE
            yield cost, ModelledState(cut, fates=(damage,))
            if len(edits) > 1:
                yield cost + _SINGLE, ModelledState(cut, fates=(damage,), others="missing")
    for draw in range(_MIXTURES if names or edits else 0):
        undone = history.undoing(names, [i for i in names if chance.random() < _CHANCE_UNDONE])
        nodes = _some(latest_last, _SINGLED_FILES, chance)
        damages = tuple(_any_damage(history, node, cut, edits[node], chance) for node in nodes)
        yield _MIXTURE + draw * _NEXT_MIXTURE, ModelledState(cut, undone, damages)


def _only_removes(change: DirectoryChange) -> bool:
    return all(entry.node is None for entry in change.entries)


def _some(choices: list[int], count: int, chance: random.Random) -> list[int]:
    """Return ``count`` choices: half are the last ones, latest first, and the rest are drawn."""
    latest, earlier = choices[: -count // 2 - 1 : -1], choices[: -count // 2]
    return latest + chance.sample(earlier, min(len(earlier), count - len(latest)))


def _name_damage(history: History, cut: int, pending: list[int], chance: random.Random) -> _Costed:
    """Yield states in which one change of name is undone, alone kept, or undone with all after it."""
    for place, index in enumerate(_some(pending, _SINGLED_NAMES, chance)):
        delay = place * _NEXT_NAME
        yield _SINGLE + delay, ModelledState(cut, history.undoing(pending, [index]))
        yield _SINGLE + delay, ModelledState(cut, history.keeping(pending, [index]))
        later = tuple(other for other in pending if other >= index)
        yield _FINE + delay, ModelledState(cut, later)
        yield _FINE + delay, ModelledState(cut, later, others="missing")
    for bits in range(2 ** len(pending) if len(pending) <= _ALL_SUBSETS_UP_TO else 0):
        undone = history.undoing(pending, [i for n, i in enumerate(pending) if bits >> n & 1])
        yield _MIXTURE, ModelledState(cut, undone)
        yield _MIXTURE + _NEXT_MIXTURE, ModelledState(cut, undone, others="missing")


def _file_damage(
    history: History, node: int, cut: int, pending: list[int], chance: random.Random
) -> Iterator[tuple[float, FileDamage]]:
    """Yield the ways in which one file may come back, given its unflushed changes."""
    losses: tuple[Loss, ...] = ("missing", "holed", "zeroed", "kept")
    for place, loss in enumerate(losses):
        yield _SINGLE + place * _NEXT_LOSS, damage_for(history, node, cut, loss)
    # The first change alone is the truncation of a file that is being rewritten.
    yield _SINGLE + _PARTIAL, FileDamage(node, pending[0] + 1)
    yield _SINGLE + _PARTIAL, FileDamage(node, pending[len(pending) // 2])
    if pending[-1] == cut - 1 and (torn := _torn(history, cut, chance)):
        yield _SINGLE + _PARTIAL, torn
    edits = history.edits[node]
    writes = [(index, edit) for index in pending if isinstance(edit := edits[index], Write)]
    if not writes:
        return
    (first, head), (last, tail), (drawn, write) = writes[0], writes[-1], chance.choice(writes)
    first_page = page_patch(head.offset_bytes, first)
    last_page = page_patch(tail.offset_bytes + tail.size_bytes - 1, last)
    one_write = Patch(write.offset_bytes, write.offset_bytes + write.size_bytes, drawn)
    for lost in (first_page, last_page, one_write):
        yield _FINE, FileDamage(node, cut, None, (lost,))
    flushed_size_bytes = version(history, node, cut, 0).size_bytes
    yield _FINE + _PARTIAL, FileDamage(node, cut, flushed_size_bytes)


def _any_damage(
    history: History, node: int, cut: int, pending: list[int], chance: random.Random
) -> FileDamage:
    """Draw any version of a file, at a size between two that it has had, with pages from others."""
    versions = [*pending, cut]
    sizes = [version(history, node, cut, chance.choice(versions)).size_bytes for _ in range(2)]
    size_bytes = chance.choice([*sizes, chance.randint(min(sizes), max(sizes))])
    patches = []
    for _ in range(chance.randrange(_MOST_PATCHES + 1) if size_bytes else 0):
        first, last = sorted(
            page_patch(chance.randrange(size_bytes), 0).start_bytes for _ in range(2)
        )
        patches.append(Patch(first, last + PAGE_BYTES, chance.choice(versions)))
    return FileDamage(node, chance.choice(versions), size_bytes, tuple(patches))
