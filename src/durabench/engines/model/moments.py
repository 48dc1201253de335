"""Chooses the cuts at which a search must strike, which are its *moments*.

Between two flushes, and under one promise, a power cut can leave whatever an earlier one could, since it
may undo all that came between. So the moments for power cuts are where a flush or a promise ends that.

*Like* operations do the same to one file, with no change of name or promise between them. They count as
one case, and the first, the middle and the last of them stand for all.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from durabench.engines.model.persistence import History
from durabench.engines.model.promises import Promises
from durabench.engines.model.trace import Chmod, DirectoryChange, Flush, Print, Resize, Write

#: Up to so many like edits, or like flushes, are each a case of their own.
_FEW_EDITS, _FEW_FLUSHES = 4, 8


@dataclass
class KillMoments:
    """Where a kill must fall."""

    between: set[int] = field(default_factory=set)
    #: The cuts that follow the writes inside which a kill must fall.
    inside: set[int] = field(default_factory=set)


@dataclass
class PowerCutMoments:
    """Where a power cut must fall."""

    #: These follow a promise, precede a flush or end the run. Each pending change is singled out.
    decisive: set[int] = field(default_factory=set)
    #: These follow a change of name or precede an acknowledgement. A decisive one comes soon after.
    passing: set[int] = field(default_factory=set)


def cuts_in_focus(history: History, promises: Promises) -> list[int]:
    trace = history.trace
    return [cut for cut in range(trace.start, len(trace.steps) + 1) if promises.at(cut).in_focus]


def for_kills(history: History, promises: Promises) -> KillMoments:
    steps = history.trace.steps
    moments = KillMoments({promise.first_cut for promise in promises.all if promise.in_focus})
    kinds = _edit_kinds(history)
    for stretch in _stretches(history, promises):
        flushes = sum(isinstance(steps[index].change, Flush) for index in stretch)
        like: dict[Hashable, list[int]] = defaultdict(list)
        phase = 0
        for index in stretch:
            if index in kinds:
                like[phase, kinds[index]].append(index)
            elif isinstance(steps[index].change, DirectoryChange):
                moments.between.update((index, index + 1))
            # A flush changes nothing for a kill, but a program flushes where its writes change roles.
            elif isinstance(steps[index].change, Flush) and flushes <= _FEW_FLUSHES:
                phase += 1
        for indexes in like.values():
            moments.between.update(index + 1 for index in _standing_for(indexes, _FEW_EDITS))
            sizes = {i: w.size_bytes for i in indexes if isinstance(w := steps[i].change, Write)}
            if sizes:
                moments.inside.add(max(sizes, key=sizes.__getitem__) + 1)
    return moments


def for_power_cuts(history: History, promises: Promises) -> PowerCutMoments:
    steps, moments = history.trace.steps, PowerCutMoments()
    kinds = _edit_kinds(history)
    # A flush that makes nothing durable is no moment.
    flushed = {history.durable_at[index] - 1: index for index in range(len(steps))}
    for stretch in _stretches(history, promises):
        like: dict[Hashable, list[int]] = defaultdict(list)
        for index in stretch:
            change = steps[index].change
            if isinstance(change, DirectoryChange):
                moments.passing.add(index + 1)
            elif isinstance(change, Flush) and index in flushed:
                like[change.node, kinds.get(flushed[index])].append(index)
        for indexes in like.values():
            moments.decisive.update(_standing_for(indexes, _FEW_FLUSHES))
    _add_promises(history, promises, moments)
    moments.passing -= moments.decisive
    return moments


def _add_promises(history: History, promises: Promises, moments: PowerCutMoments) -> None:
    steps = history.trace.steps

    def prints(index: int) -> bool:
        return 0 <= index < len(steps) and isinstance(steps[index].change, Print)

    # Whether the present burst of lines has had its moment.
    struck = False
    for promise, following in zip(promises.all, [*promises.all[1:], None], strict=True):
        first = promise.first_cut
        last = following.first_cut - 1 if following else len(steps)
        ends_burst = not all(map(prints, range(first, last + 1)))
        if promise.in_focus:
            if promise.acknowledges or (ends_burst and not struck):
                moments.decisive.add(first)
            if not following or not following.in_focus:
                moments.decisive.add(last)
            elif ends_burst:
                (moments.passing if following.acknowledges else moments.decisive).add(last)
        struck = not ends_burst and promise.in_focus and (struck or promise.acknowledges)


def _stretches(history: History, promises: Promises) -> Iterator[list[int]]:
    """Divide the operations in focus wherever a name or the promise changes."""
    trace = history.trace
    stretch: list[int] = []
    for index in range(trace.start, len(trace.steps)):
        promise = promises.at(index + 1)
        if promise.first_cut == index + 1 or index in history.directory_changes:
            yield stretch
            stretch = []
        if promise.in_focus:
            stretch.append(index)
    yield stretch


def _edit_kinds(history: History) -> dict[int, Hashable]:
    """Return, for each edit, a value that is equal for like edits.

    A write that makes its file longer is unlike one in place. One that goes back in its file is unlike
    one that goes on, since that is how a header or a commit record is written.
    """
    kinds: dict[int, Hashable] = {}
    for node, edits in history.edits.items():
        position_bytes = 0
        for index, edit in edits.items():
            if isinstance(edit, Resize | Chmod):
                kinds[index] = node, edit.kind
            else:
                grows = edit.end_bytes > history.sizes_before.get(index, edit.end_bytes)
                kinds[index] = node, grows, edit.offset_bytes < position_bytes
                position_bytes = edit.end_bytes
    return kinds


def _standing_for(indexes: list[int], few: int) -> list[int]:
    if len(indexes) <= few:
        return indexes
    return [indexes[0], indexes[len(indexes) // 2], indexes[-1]]
