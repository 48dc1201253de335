"""Which crash states of a trace to try, the likeliest to show a loss first.

Between two cache flushes, the disk may keep any subset of the writes, and any part of each.
"""

import itertools
import random
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from durabench.engines.block.log import DiskRequest, Kind
from durabench.engines.block.trace import BlockTrace, Cut
from durabench.records.schema import Action

#: The unit that a drive writes whole.
BLOCK_BYTES = 4096

#: The calls after which a commit does harm, the likeliest first.
_DANGER = ("open", "rename", "delete", "resize", "write", "link", "mkdir", "close", "flush", None)
_CLAIMS_PER_EPOCH = 8
_ALL_SUBSETS_UP_TO = 4
_MOST_SUBSETS = 48

_Torn = tuple[int, int, int] | None


@dataclass(frozen=True)
class _Epoch:
    """The writes between two flushes, and the marks made meanwhile."""

    requests: range
    marks: range

    def cut(self, kept: int = 0, torn: _Torn = None) -> Cut:
        """Just before the next flush, when the most has been promised."""
        return Cut(
            requests=self.requests.stop,
            marks=self.marks.stop,
            flushed=self.requests.start,
            kept=f"{kept:x}",
            torn=torn,
        )


def plan(trace: BlockTrace, claim: Callable[[bytes], object], seed: str, quiet: bool) -> list[Cut]:
    """No two are the same disk under the same claim."""
    epochs = _epochs(trace)
    # Only the subject's own flushes delimit a quiet epoch, so its subsets hold the subject's data.
    thorough = quiet or len(epochs) == 1
    ranked: list[tuple[float, int, Cut]] = []
    for epoch, turn, danger in _in_turns(trace, epochs):
        first = turn
        if quiet and any(trace.marks[index].kind in ("end", "commit") for index in epoch.marks):
            # What the whole run left unflushed, and then what a commit makes of that.
            first = epoch.requests.start - len(trace.requests) - 1
        elif quiet and any(trace.marks[index].kind == "output" for index in epoch.marks):
            # Something was promised meanwhile, perhaps before the flush that would make it true.
            danger = -1
        for older, cut in enumerate(_flushed_states(trace, epoch, claim)):
            ranked.append((turn + 1 + older if older else first, danger, cut))
        chance = random.Random(f"{seed} {epoch.requests.start}")
        for index, cut in enumerate(_partial_states(trace, epoch, chance, thorough)):
            ranked.append((turn + 0.5 + index, danger, cut))
    if last := epochs[-1].requests:
        # Any other epoch's "all arrived" is the next one's "none arrived".
        ranked.append((0, len(_DANGER), epochs[-1].cut((1 << len(last)) - 1)))
    return [cut for _, _, cut in sorted(ranked, key=lambda entry: entry[:2])]


def _in_turns(trace: BlockTrace, epochs: list[_Epoch]) -> Iterator[tuple[_Epoch, float, int]]:
    """Each epoch, the latest first, with its turn and the danger of the call that came before it.

    Epochs are grouped by that call and the next, and the groups take turns, so that a small budget
    sees each kind of moment once before it sees any twice.
    """
    calls: list[tuple[Action | None, str]] = [(None, "")]
    for mark in trace.marks:
        unnumbered = re.sub("[0-9]+", "", " ".join(mark.paths))
        calls.append((mark.action, unnumbered) if mark.kind in ("call", "end") else calls[-1])
    turns: Counter[object] = Counter()
    groups: defaultdict[Action | None, dict[object, int]] = defaultdict(dict)
    for epoch in reversed(epochs):
        action, paths = calls[epoch.marks.start]
        group = (action, paths, calls[epoch.marks.stop][0], bool(epoch.marks))
        if epoch.marks:
            siblings = groups[action]
            turn = turns[group] + 0.2 * siblings.setdefault(group, len(siblings))
        else:
            # It lies inside one commit, and mostly recovers to the files of the epoch beside it.
            turn = turns[group] + 2
        turns[group] += 1
        yield epoch, turn, _DANGER.index(action)


def _epochs(trace: BlockTrace) -> list[_Epoch]:
    """A flush with no write before it changes nothing, and starts no epoch."""
    dates = [mark.requests for mark in trace.marks]
    flushes = [
        index
        for index in range(trace.start, len(trace.requests))
        if trace.requests[index].kind is Kind.FLUSH
    ]
    epochs = []
    start, first_mark = trace.start, 0
    for stop in (*flushes, len(trace.requests)):
        if stop > start or stop == len(trace.requests):
            last_mark = bisect_right(dates, stop)
            epochs.append(_Epoch(range(start, stop), range(first_mark, last_mark)))
            first_mark = bisect_left(dates, stop + 1)
        start = stop + 1
    return epochs


def _flushed_states(
    trace: BlockTrace, epoch: _Epoch, claim: Callable[[bytes], object]
) -> Iterator[Cut]:
    """The flushed disk alone, from the moment of each claim made meanwhile, the last first."""
    moments = [index + 1 for index in epoch.marks if trace.marks[index].kind == "output"]
    if len(moments) > 4 * _CLAIMS_PER_EPOCH:
        moments = moments[:: -(len(moments) // (2 * _CLAIMS_PER_EPOCH))][::-1]
    runs = itertools.groupby(
        [epoch.marks.start, *moments], key=lambda marks: claim(trace.output_after(marks))
    )
    firsts = [next(run) for _, run in runs][::-1]
    for marks in firsts[:: -(-len(firsts) // _CLAIMS_PER_EPOCH)]:
        flushed = epoch.requests.start
        requests = max(flushed, trace.marks[marks - 1].requests if marks else 0)
        yield Cut(requests=requests, marks=marks, flushed=flushed)


def _partial_states(
    trace: BlockTrace, epoch: _Epoch, chance: random.Random, thorough: bool
) -> Iterator[Cut]:
    count = len(epoch.requests)
    masks = _subsets(count, chance, thorough)
    tears = _tears(trace.requests, epoch.requests, chance, thorough)
    for mask, torn in itertools.zip_longest(masks, tears):
        if mask:
            yield epoch.cut(mask)
        if torn:
            yield epoch.cut((1 << count) - 1, torn)


def _subsets(count: int, chance: random.Random, thorough: bool) -> list[int]:
    """Neither none nor all. Losing one write alone is what shows a missing barrier."""
    everything = (1 << count) - 1
    if count < 2:
        return []
    if thorough and count <= _ALL_SUBSETS_UP_TO:
        return sorted(range(1, everything), key=lambda mask: -mask.bit_count())
    masks = []
    for index in chance.sample(range(count), min(count, _MOST_SUBSETS)):
        masks += [everything ^ 1 << index, chance.getrandbits(count), (1 << index) - 1, 1 << index]
    wanted = min(_MOST_SUBSETS, 8 + count) if thorough else 1 + count // 8
    return [mask for mask in dict.fromkeys(masks) if 0 < mask < everything][:wanted]


def _tears(
    requests: list[DiskRequest], indices: range, chance: random.Random, thorough: bool
) -> list[_Torn]:
    """The end, the start or one block is missing from a write. Longer writes are likelier torn."""
    inner = {
        index: edges
        for index in indices
        if requests[index].kind is Kind.WRITE and (edges := _inner_edges(requests[index]))
    }
    if not inner:
        return []
    tears: list[_Torn] = []
    weights = [len(edges) for edges in inner.values()]
    for index in chance.choices(list(inner), weights, k=6 if thorough else 1):
        length, edge = requests[index].end - requests[index].start, chance.choice(inner[index])
        shapes = ((edge, length), (0, edge), (edge, min(length, edge + BLOCK_BYTES)))
        tears.append((index, *(shapes[len(tears) % 3] if thorough else chance.choice(shapes))))
    return list(dict.fromkeys(tears))


def _inner_edges(request: DiskRequest) -> range:
    """Where a block of the disk begins inside the write, counted from the write's start."""
    return range(
        BLOCK_BYTES - request.start % BLOCK_BYTES, request.end - request.start, BLOCK_BYTES
    )
