"""Chooses which power cuts of a recorded run to try, and in what order.

The disk's cache flushes divide its writes into *epochs*. A cut within an epoch leaves every write of the
earlier epochs, and any subset of that epoch's own, one of which may be torn. So each epoch has two kinds
of state: the *flushed* disk, with none of its writes, and the *partial* ones.

The flushed disk of an epoch is required, judged against all that was promised before the epoch ended.
Partial states are a seeded sample, since a journal keeps the order that matters by flushing. Without a
journal, a name and its inode can fall into one epoch, and either may arrive alone. So there each write
is also tried alone and left out alone, and every state is required.

States are ordered by *turn*: each kind of moment gets one state in turn 0 before any gets a second in
turn 1. Within a turn, the more dangerous moments come first.
"""

import itertools
import math
import random
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from durabench.engines.block.log import DiskRequest, Kind
from durabench.engines.block.trace import BlockTrace, Cut
from durabench.records.schema import Action

#: The unit that a drive writes whole.
BLOCK_BYTES = 4096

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
#: An epoch's partial states come this far behind its flushed state, which shows a loss more often.
_PARTIAL_DELAY_TURNS = 0.5
#: Moments after the same call on another file come a little later, so that other calls get a turn.
_OTHER_FILE_DELAY_TURNS = 0.2
#: An epoch with no call in it lies inside one commit, and mostly recovers as the one beside it does.
_INSIDE_COMMIT_DELAY_TURNS = 2

#: An epoch is judged against at most this many of the promises made during it, the last among them.
_PROMISES_PER_EPOCH = 8
#: An epoch of up to this many writes is tried in every subset, and a longer one in at most so many.
_ALL_SUBSETS_UP_TO, _MOST_SUBSETS = 4, 48
#: A thorough sample has a subset for each write and these more. A light one has one for so many writes.
_EXTRA_SUBSETS, _WRITES_PER_SUBSET = 8, 8
_THOROUGH_TEARS = 6
#: A longer write is taken to be a file's data. A large save has too many of those to single them out.
_METADATA_BYTES = 16 * BLOCK_BYTES

_Promised = Callable[[bytes], object]
_Torn = tuple[int, int, int] | None


class PlannedCut(NamedTuple):
    """A cut, and whether it is needed to cover every acknowledgement and flush."""

    cut: Cut
    required: bool


@dataclass(frozen=True)
class _Epoch:
    """The writes between two flushes, and the marks made meanwhile."""

    requests: range
    marks: range

    def cut(self, kept: int = 0, torn: _Torn = None) -> Cut:
        """Return a cut just before the next flush, which is when the most has been promised."""
        return Cut(
            requests=self.requests.stop,
            marks=self.marks.stop,
            flushed=self.requests.start,
            kept=f"{kept:x}",
            torn=torn,
        )


def plan(
    trace: BlockTrace, promised: _Promised, seed: str, quiet: bool, journal: bool = True
) -> list[PlannedCut]:
    """Return the power cuts to try, the likeliest to fail first.

    Two cuts that leave the same blocks under the same promise count as one. ``quiet`` says that the
    engine forced no commits during the run.
    """
    epochs = _epochs(trace)
    # Only the subject's own flushes end a quiet epoch, so its subsets hold the subject's own data.
    thorough = quiet or len(epochs) == 1
    ranked: list[tuple[float, int, PlannedCut]] = []
    for epoch, turn, danger in _in_turns(trace, epochs):
        kinds = {trace.marks[index].kind for index in epoch.marks}
        first_turn = turn
        if quiet and kinds & {"end", "commit"}:
            # The epochs at the end of the run go first of all, so they get negative turns. These rise
            # with time: first comes what the run left unflushed, and then what a commit makes of that.
            first_turn = epoch.requests.start - len(trace.requests) - 1
        elif quiet and "output" in kinds:
            danger = _PROMISE_DANGER
        latest, *earlier = _flushed_states(trace, epoch, promised)
        ranked.append((first_turn, danger, PlannedCut(latest, _is_required(trace, epoch))))
        for age, cut in enumerate(earlier, start=1):
            ranked.append((turn + 1 + age, danger, PlannedCut(cut, required=False)))
        chance = random.Random(f"{seed} {epoch.requests.start}")
        for place, cut in enumerate(_partial_states(trace, epoch, chance, thorough, journal)):
            ranked.append((turn + _PARTIAL_DELAY_TURNS + place, danger, PlannedCut(cut, False)))
    if last := epochs[-1].requests:
        # For any other epoch, all of its writes arriving is the next epoch's flushed state.
        everything = epochs[-1].cut((1 << len(last)) - 1)
        ranked.append((0, len(_BY_DANGER), PlannedCut(everything, required=False)))
    cuts = [cut for _, _, cut in sorted(ranked, key=lambda entry: entry[:2])]
    return cuts if journal else [cut._replace(required=True) for cut in cuts]


def _is_required(trace: BlockTrace, epoch: _Epoch) -> bool:
    """An epoch is required unless it lies inside one commit, or between two writes to one file."""
    marks = [trace.marks[index] for index in epoch.marks if trace.marks[index].kind != "commit"]
    earlier = (trace.marks[index] for index in reversed(range(epoch.marks.start)))
    before = next((mark for mark in earlier if mark.kind != "commit"), None)
    amid_writes = (
        before is not None
        and before.action == "write"
        and {(mark.action, mark.paths) for mark in marks} <= {(before.action, before.paths)}
    )
    return bool(epoch.marks) and not amid_writes


def _in_turns(trace: BlockTrace, epochs: list[_Epoch]) -> Iterator[tuple[_Epoch, float, int]]:
    """Yield each epoch, the latest first, with its turn and the danger of the call before it.

    Epochs are of one kind if they lie between the same two calls, on files whose names differ only in
    their digits.
    """
    last_calls: list[tuple[Action | None, str]] = [(None, "")]
    for mark in trace.marks:
        call = mark.action, re.sub("[0-9]+", "", " ".join(mark.paths))
        last_calls.append(call if mark.kind in ("call", "end") else last_calls[-1])
    turns: Counter[object] = Counter()
    kinds_after: defaultdict[Action | None, dict[object, int]] = defaultdict(dict)
    for epoch in reversed(epochs):
        action, paths = last_calls[epoch.marks.start]
        kind = (action, paths, last_calls[epoch.marks.stop][0], bool(epoch.marks))
        delay_turns: float = _INSIDE_COMMIT_DELAY_TURNS
        if epoch.marks:
            kinds = kinds_after[action]
            delay_turns = _OTHER_FILE_DELAY_TURNS * kinds.setdefault(kind, len(kinds))
        yield epoch, turns[kind] + delay_turns, _BY_DANGER.index(action)
        turns[kind] += 1


def _epochs(trace: BlockTrace) -> list[_Epoch]:
    """Split the run at its flushes. A flush with no write before it changes nothing, and is skipped."""
    requests_before = [mark.requests for mark in trace.marks]
    flushes = [
        index
        for index in range(trace.start, len(trace.requests))
        if trace.requests[index].kind is Kind.FLUSH
    ]
    epochs = []
    start, first_mark = trace.start, 0
    for stop in (*flushes, len(trace.requests)):
        if stop > start or stop == len(trace.requests):
            last_mark = bisect_right(requests_before, stop)
            epochs.append(_Epoch(range(start, stop), range(first_mark, last_mark)))
            first_mark = bisect_left(requests_before, stop + 1)
        start = stop + 1
    return epochs


def _flushed_states(trace: BlockTrace, epoch: _Epoch, promised: _Promised) -> Iterator[Cut]:
    """Yield the epoch's flushed disk at the moment of each promise made during it, the last first."""
    moments = [index + 1 for index in epoch.marks if trace.marks[index].kind == "output"]
    # Reading a promise reads all the output so far, so a talkative program's moments are thinned first.
    moments = _spread(moments[::-1], 4 * _PROMISES_PER_EPOCH)[::-1]
    same_promise = itertools.groupby(
        [epoch.marks.start, *moments], key=lambda marks: promised(trace.output_after(marks))
    )
    new_promises = [next(group) for _, group in same_promise]
    for marks in _spread(new_promises[::-1], _PROMISES_PER_EPOCH):
        flushed = epoch.requests.start
        requests = max(flushed, trace.marks[marks - 1].requests if marks else 0)
        yield Cut(requests=requests, marks=marks, flushed=flushed)


def _spread(items: list[int], most: int) -> list[int]:
    """Return at most so many of the items, evenly spaced, beginning with the first."""
    return items[:: max(1, math.ceil(len(items) / most))]


def _partial_states(
    trace: BlockTrace, epoch: _Epoch, chance: random.Random, thorough: bool, journal: bool
) -> Iterator[Cut]:
    """Yield subsets of the epoch's writes and torn writes, in alternation."""
    count = len(epoch.requests)
    masks = _subsets(count, chance, thorough)
    if not journal:
        masks = list(dict.fromkeys([*_singles(trace.requests, epoch.requests), *masks]))
    tears = _tears(trace.requests, epoch.requests, chance, thorough)
    for mask, torn in itertools.zip_longest(masks, tears):
        if mask:
            yield epoch.cut(mask)
        if torn:
            yield epoch.cut((1 << count) - 1, torn)


def _subsets(count: int, chance: random.Random, thorough: bool) -> list[int]:
    """Return bit masks in which some of ``count`` writes arrive, and some do not.

    The loss of a single write comes first, because that is what shows a missing barrier.
    """
    everything = (1 << count) - 1
    if count < 2:
        return []
    if thorough and count <= _ALL_SUBSETS_UP_TO:
        return sorted(range(1, everything), key=lambda mask: -mask.bit_count())
    masks = []
    for index in chance.sample(range(count), min(count, _MOST_SUBSETS)):
        alone = 1 << index
        all_others, all_earlier = everything ^ alone, alone - 1
        masks += [all_others, chance.getrandbits(count), all_earlier, alone]
    wanted = 1 + count // _WRITES_PER_SUBSET
    if thorough:
        wanted = min(_MOST_SUBSETS, _EXTRA_SUBSETS + count)
    return [mask for mask in dict.fromkeys(masks) if 0 < mask < everything][:wanted]


def _singles(requests: list[DiskRequest], indices: range) -> Iterator[int]:
    """Yield bit masks in which one write alone is lost, and in which it alone arrives."""
    everything = (1 << len(indices)) - 1
    for place, index in enumerate(indices):
        alone = 1 << place
        if alone != everything and requests[index].end - requests[index].start <= _METADATA_BYTES:
            yield from (everything ^ alone, alone)


def _tears(
    requests: list[DiskRequest], indices: range, chance: random.Random, thorough: bool
) -> list[_Torn]:
    """Return writes that lack their end, their start or one block. Longer writes are torn more often."""
    inner = {
        index: edges
        for index in indices
        if requests[index].kind is Kind.WRITE and (edges := _inner_edges(requests[index]))
    }
    if not inner:
        return []
    tears: list[_Torn] = []
    weights = [len(edges) for edges in inner.values()]
    for index in chance.choices(list(inner), weights, k=_THOROUGH_TEARS if thorough else 1):
        length, edge = requests[index].end - requests[index].start, chance.choice(inner[index])
        shapes = ((edge, length), (0, edge), (edge, min(length, edge + BLOCK_BYTES)))
        shape = shapes[len(tears) % len(shapes)] if thorough else chance.choice(shapes)
        tears.append((index, *shape))
    return list(dict.fromkeys(tears))


def _inner_edges(request: DiskRequest) -> range:
    """Return where a block of the disk begins inside the write, counted from the write's start."""
    return range(
        BLOCK_BYTES - request.start % BLOCK_BYTES, request.end - request.start, BLOCK_BYTES
    )
