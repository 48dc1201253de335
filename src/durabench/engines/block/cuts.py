"""Chooses which power cuts of a recorded run to try, and in what order.

Each epoch has two kinds of state: the *flushed* disk, with none of its writes, and the *partial* ones.
The bound holds the flushed disk under each promise made during the epoch, and the systematic losses of
``losses``. It leaves to the optional states a seeded sample of other losses, and the epochs deep inside
a stretch of like writes. Without a journal, a name and its inode can fall into one epoch, and either
may arrive alone. So there each write is also tried alone and left out alone, and every state is required.

States are ordered by *turn*: each kind of moment gets one state in turn 0 before any gets a second in
turn 1. Within a turn, the more dangerous moments come first.
"""

import itertools
import math
import random
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeVar

from durabench.engines.block.epochs import Epoch, among_like_writes, split
from durabench.engines.block.log import Kind
from durabench.engines.block.losses import Loss, Losses
from durabench.engines.block.trace import BlockTrace, Cut
from durabench.records.schema import Action

BOUND = "every acknowledgement, flush and change of name, with the writes between them lost, kept or torn"

#: The calls after which a journal commit does harm, the most dangerous first. A commit after an open
#: makes a truncation durable, and one after a rename or a deletion can get ahead of the new data.
_BY_DANGER = (
    "open",
    "rename",
    "delete",
    "resize",
    "write",
    "link",
    "mkdir",
    "close",
    "flush",
    None,
)
#: A promise made just before a flush is more dangerous than any call, as it may have come too soon.
_PROMISE_DANGER = -1
#: Moments after the same call on another file come a little later, so that other calls get a turn.
_OTHER_FILE_DELAY_TURNS = 0.2
#: An epoch with no call in it lies inside one commit, and mostly recovers as the one beside it does.
_INSIDE_COMMIT_DELAY_TURNS = 2
#: An epoch is judged against at most this many of the promises made during it, the last among them.
_PROMISES_PER_EPOCH = 8

_T = TypeVar("_T")
_Promised = Callable[[bytes], object]


class _Tier(IntEnum):
    """The groups in which states are tried. Turns order the states within each."""

    #: The flushed disk under the last promise made during its epoch, which shows a loss most often.
    FLUSHED = 0
    REST_OF_BOUND = 1
    OPTIONAL = 2


class PlannedCut(NamedTuple):
    """A cut, and whether it lies within the bound."""

    cut: Cut
    required: bool


@dataclass(frozen=True)
class CutPlan:
    """The cuts to try, the likeliest to fail first, and how many others are the same as one of them."""

    cuts: list[PlannedCut]
    same: int


class _Ranked(NamedTuple):
    """A cut, after the three numbers that give its place in the order."""

    tier: _Tier
    turn: float
    danger: int
    cut: Cut


class Planner:
    """Plans the cuts of one search's runs, which all begin from the same disk.

    Two cuts are the same if they have the same promise, and differ only in redundant requests.
    """

    def __init__(
        self, promised: _Promised, in_focus: Callable[[bytes], bool], seed: str, journal: bool
    ) -> None:
        self._promised, self._in_focus = promised, in_focus
        self._seed, self._journal = seed, journal
        #: The promises under which the bound holds the starting disk, which all runs have in common.
        self._at_start: list[object] = []

    def plan(self, trace: BlockTrace, quiet: bool, redundant: Set[int] = frozenset()) -> CutPlan:
        """Plan one run. ``quiet`` says that the engine forced no commits during it."""
        mattering = [
            index
            for index in range(trace.start, len(trace.requests))
            if index not in redundant and trace.requests[index].kind is not Kind.FLUSH
        ]
        promises: defaultdict[Hashable, list[object]] = defaultdict(list)
        ranked = sorted(self._ranked(trace, quiet, redundant), key=lambda entry: entry[:3])
        cuts = []
        for tier, _, _, cut in ranked:
            required = tier is not _Tier.OPTIONAL or not self._journal
            disk = _disk_key(cut, mattering, redundant)
            earlier = promises[disk]
            promise = self._promised(trace.output_after(cut.marks))
            if promise in earlier or (not disk and promise in self._at_start):
                continue
            (self._at_start if required and not disk else earlier).append(promise)
            cuts.append(PlannedCut(cut, required))
        return CutPlan(cuts, len(ranked) - len(cuts) + _writes_with_no_cut(trace, self._in_focus))

    def _ranked(self, trace: BlockTrace, quiet: bool, redundant: Set[int]) -> Iterator[_Ranked]:
        epochs = split(trace, self._in_focus)
        late, amid = among_like_writes(trace, epochs)
        # Only the subject's own flushes end a quiet epoch, so its subsets hold the subject's own data.
        thorough = quiet or len(epochs) == 1
        for epoch, turn, danger in _in_turns(trace, epochs):
            kinds = {trace.marks[index].kind for index in epoch.marks}
            first_turn = turn
            if quiet and kinds & {"end", "commit"}:
                # The epochs at the end of the run go first of all, so they get negative turns. These rise
                # with time: first comes what the run left unflushed, and then what a commit makes of that.
                first_turn = epoch.requests.start - len(trace.requests) - 1
            elif quiet and "output" in kinds:
                danger = _PROMISE_DANGER
            first, rest = _Tier.FLUSHED, _Tier.REST_OF_BOUND
            if epoch in amid:
                first = rest = _Tier.OPTIONAL
            latest, *earlier = _flushed_states(trace, epoch, self._promised)
            yield _Ranked(first if epoch.marks else rest, first_turn, danger, latest)
            for age, cut in enumerate(earlier, start=1):
                yield _Ranked(rest, turn + age, danger, cut)
            if epoch in late and not quiet:
                # The quiet run loses and tears the same file's data, when the subject flushes it.
                rest = _Tier.OPTIONAL
            losses = Losses(trace.requests, epoch, redundant)
            systematic = itertools.chain(
                losses.systematic(), () if self._journal else losses.singles()
            )
            sample = losses.sample(random.Random(f"{self._seed} {epoch.requests.start}"), thorough)
            for tier, chosen in ((rest, systematic), (_Tier.OPTIONAL, sample)):
                for place, cut in enumerate(_partial_states(epoch, losses, chosen)):
                    yield _Ranked(tier, turn + place, danger, cut)
        for epoch, following in itertools.zip_longest(epochs, epochs[1:]):
            # Where another epoch follows, all of these writes arriving is that one's flushed state.
            if epoch.requests and not (following and following.marks.start <= epoch.marks.stop):
                yield _Ranked(_Tier.REST_OF_BOUND, 0, len(_BY_DANGER), epoch.cut(epoch.everything))


def _disk_key(cut: Cut, mattering: list[int], redundant: Set[int]) -> Hashable:
    """Return a value that two cuts of a run share if they differ only in redundant requests.

    It is ``None`` for the starting disk.
    """
    flushed = bisect_left(mattering, cut.flushed)
    arrived = tuple(index for index in cut.arrived() if index not in redundant)
    return (flushed, arrived, cut.torn) if flushed or arrived else None


def _writes_with_no_cut(trace: BlockTrace, in_focus: Callable[[bytes], bool]) -> int:
    """Count the write calls that the disk saw nothing of, before the next write to the same file."""
    served_at: dict[tuple[str, ...], int] = {}
    count, focused = 0, in_focus(b"")
    for mark in trace.marks:
        if mark.kind == "output":
            focused = in_focus(trace.output[: mark.output_bytes])
            served_at.clear()
        elif mark.action == "write" and focused:
            count += served_at.get(mark.paths) == mark.requests
            served_at[mark.paths] = mark.requests
    return count


def _in_turns(trace: BlockTrace, epochs: list[Epoch]) -> Iterator[tuple[Epoch, float, int]]:
    """Yield each epoch, the latest first, with its turn and the danger of the call before it.

    Epochs are of one kind if they lie between the same two calls, on files whose names differ only in
    their digits.
    """
    last_calls: list[tuple[Action | None, tuple[str, ...]]] = [(None, ())]
    for mark in trace.marks:
        is_call = mark.kind in ("call", "end")
        last_calls.append((mark.action, mark.paths) if is_call else last_calls[-1])
    turns: Counter[object] = Counter()
    kinds_after: defaultdict[Action | None, dict[object, int]] = defaultdict(dict)
    for epoch in reversed(epochs):
        action, paths = last_calls[epoch.marks.start]
        names = re.sub("[0-9]+", "", " ".join(paths))
        kind = (action, names, last_calls[epoch.marks.stop][0], bool(epoch.marks))
        delay_turns: float = _INSIDE_COMMIT_DELAY_TURNS
        if epoch.marks:
            kinds = kinds_after[action]
            delay_turns = _OTHER_FILE_DELAY_TURNS * kinds.setdefault(kind, len(kinds))
        yield epoch, turns[kind] + delay_turns, _BY_DANGER.index(action)
        turns[kind] += 1


def _flushed_states(trace: BlockTrace, epoch: Epoch, promised: _Promised) -> Iterator[Cut]:
    """Yield the epoch's flushed disk at the moment of each promise made during it, the last first."""
    moments = [index + 1 for index in epoch.marks if trace.marks[index].kind == "output"]
    # Reading a promise reads all the output so far, so a talkative program's moments are thinned first.
    moments = spread(moments[::-1], 4 * _PROMISES_PER_EPOCH)[::-1]
    same_promise = itertools.groupby(
        [epoch.marks.start, *moments], key=lambda marks: promised(trace.output_after(marks))
    )
    new_promises = [next(group) for _, group in same_promise]
    for marks in spread(new_promises[::-1], _PROMISES_PER_EPOCH):
        flushed = epoch.requests.start
        requests = max(flushed, trace.marks[marks - 1].requests if marks else 0)
        yield Cut(requests=requests, marks=marks, flushed=flushed)


def spread(items: list[_T], most: int) -> list[_T]:
    """Return at most so many of the items, evenly spaced, beginning with the first."""
    return items[:: max(1, math.ceil(len(items) / most))]


def _partial_states(epoch: Epoch, losses: Losses, chosen: Iterator[Loss]) -> Iterator[Cut]:
    """Yield a cut for each distinct loss that leaves some of the epoch's writes, but not all."""
    for lost, torn in dict.fromkeys(chosen):
        if torn or 0 < len(lost) < len(losses.writes):
            mask = sum(1 << (index - epoch.requests.start) for index in lost)
            yield epoch.cut(epoch.everything ^ mask, torn)
