"""The ways in which a cut can lose some of an epoch's writes, and keep the others.

Writes that follow one another on the disk form a *run*, which is most often one file's data. The
systematic losses treat a run as one thing that arrives, is lost or is torn, however many requests it
took. A seeded sample then picks among single requests.
"""

import itertools
import math
import random
from collections.abc import Iterator, Set
from typing import NamedTuple

from durabench.engines.block.epochs import Epoch
from durabench.engines.block.log import DiskRequest, Kind
from durabench.engines.block.trace import Torn

#: The unit that a drive writes whole.
BLOCK_BYTES = 4096

#: An epoch with more runs than this has them lost and kept in so many groups of neighbours.
_MOST_GROUPS = 8
#: A run of up to this many blocks, which may be several small files, loses each block in turn.
_EACH_BLOCK_UP_TO = 4
#: A longer write is taken to be a file's data. A large save has too many of those to single them out.
_METADATA_BYTES = 16 * BLOCK_BYTES

#: A thorough sample has a subset for each write and these more. A light one has one for so many writes.
_EXTRA_SUBSETS, _WRITES_PER_SUBSET = 8, 8
_MOST_SUBSETS, _THOROUGH_TEARS = 48, 6

#: The indexes of some requests, in order.
_Run = list[int]


class Loss(NamedTuple):
    """The requests that never arrive, by their indexes, and one that arrives only in part."""

    lost: frozenset[int]
    torn: Torn | None = None


class Losses:
    """The losses that one epoch allows. Its redundant requests always arrive."""

    def __init__(self, requests: list[DiskRequest], epoch: Epoch, redundant: Set[int]) -> None:
        self._requests = requests
        #: The indexes of the requests that can be lost.
        self.writes = [index for index in epoch.requests if index not in redundant]

    def systematic(self) -> Iterator[Loss]:
        """Yield subsets of the runs and torn runs, in alternation."""
        runs = self._runs()
        size = max(math.ceil(len(runs) / _MOST_GROUPS), 1)
        groups = [runs[start : start + size] for start in range(0, len(runs), size)]
        subsets = _subsets([list(itertools.chain(*group)) for group in groups])
        tears = (self._tears(max(group, key=self._size_bytes)) for group in groups)
        return _alternating(subsets, _alternating(*tears))

    def singles(self) -> Iterator[Loss]:
        """Yield the losses in which one short write alone is lost, and in which it alone arrives."""
        for index in self.writes:
            if self._size_bytes([index]) <= _METADATA_BYTES:
                yield Loss(frozenset({index}))
                yield Loss(frozenset(self.writes) - {index})

    def sample(self, chance: random.Random, thorough: bool) -> Iterator[Loss]:
        """Yield subsets of the requests and torn requests, chosen by chance, in alternation."""
        return _alternating(
            self._some_subsets(chance, thorough), self._some_tears(chance, thorough)
        )

    def _runs(self) -> list[_Run]:
        runs: list[_Run] = []
        end = None
        for index in self.writes:
            request = self._requests[index]
            if request.start != end:
                runs.append([])
            runs[-1].append(index)
            end = request.end
        return runs

    def _size_bytes(self, run: _Run) -> int:
        return self._requests[run[-1]].end - self._requests[run[0]].start

    def _tears(self, run: _Run) -> Iterator[Loss]:
        """Yield the run without its second half, and without its first block or one in the middle.

        These leave a new header before old data, an old header before new data, and a hole between a
        new header and a new trailer.
        """
        start, end = self._requests[run[0]].start, self._requests[run[-1]].end
        edges = [start, *_inner_edges(start, end), end]
        blocks = list(itertools.pairwise(edges))
        if len(blocks) < 2:
            return
        middle = blocks[len(blocks) // 2]
        yield self._without(run, middle[0], end)
        for block in blocks if len(blocks) <= _EACH_BLOCK_UP_TO else (blocks[0], middle):
            yield self._without(run, *block)

    def _without(self, run: _Run, start: int, end: int) -> Loss:
        """Return the loss of a range of the disk from a run. Only one request can lose a part."""
        lost, torn = set(), None
        for index in run:
            request = self._requests[index]
            low, high = max(start, request.start), min(end, request.end)
            if (low, high) == (request.start, request.end):
                lost.add(index)
            elif low < high:
                torn = torn or (index, low - request.start, high - request.start)
        return Loss(frozenset(lost), torn)

    def _some_subsets(self, chance: random.Random, thorough: bool) -> Iterator[Loss]:
        writes, count = self.writes, len(self.writes)
        wanted = 1 + count // _WRITES_PER_SUBSET
        if thorough:
            wanted = min(_MOST_SUBSETS, _EXTRA_SUBSETS + count)

        def around(place: int) -> Iterator[list[int]]:
            yield [writes[place]]
            yield [index for index in writes if chance.getrandbits(1)]
            yield writes[place:]
            yield writes[:place] + writes[place + 1 :]

        subsets = itertools.chain.from_iterable(map(around, chance.sample(range(count), count)))
        return (Loss(frozenset(lost)) for lost in itertools.islice(subsets, wanted))

    def _some_tears(self, chance: random.Random, thorough: bool) -> Iterator[Loss]:
        """Yield writes that lack their end, their start or one block. Longer ones are torn more often."""
        inner = {
            index: edges
            for index in self.writes
            if (request := self._requests[index]).kind is Kind.WRITE
            and (edges := _inner_edges(request.start, request.end))
        }
        if not inner:
            return
        weights = [len(edges) for edges in inner.values()]
        for index in chance.choices(list(inner), weights, k=_THOROUGH_TEARS if thorough else 1):
            request, edge = self._requests[index], chance.choice(inner[index])
            shapes = ((edge, request.end), (request.start, edge), (edge, edge + BLOCK_BYTES))
            yield self._without([index], *chance.choice(shapes))


def _subsets(groups: list[_Run]) -> Iterator[Loss]:
    """Yield the loss of each group alone, of all but each, and of all from each onwards.

    For up to three groups, that is every subset. The loss of a single one comes first, because that is what
    shows a missing barrier.
    """
    places = range(len(groups))
    for lost in itertools.chain(
        ([groups[place]] for place in places),
        (groups[:place] + groups[place + 1 :] for place in places),
        (groups[place:] for place in places),
    ):
        yield Loss(frozenset(itertools.chain(*lost)))


def _alternating(*sources: Iterator[Loss]) -> Iterator[Loss]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*sources)))


def _inner_edges(start: int, end: int) -> range:
    """Return where a block of the disk begins, between two offsets."""
    return range(start + BLOCK_BYTES - start % BLOCK_BYTES, end, BLOCK_BYTES)
