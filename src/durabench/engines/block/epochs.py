"""Splits a recorded run into *epochs*, each of which holds the disk's writes between two flushes.

A cut within an epoch leaves every write of the earlier epochs, and any part of that epoch's own.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from durabench.engines.block.log import Kind
from durabench.engines.block.trace import BlockTrace, Cut, Mark, Torn

#: Of a long stretch of writes, the epochs after this many of each file's first are told apart.
_FIRST_WRITES = 2


@dataclass(frozen=True)
class Epoch:
    """The indexes of the writes between two flushes, and of the marks made meanwhile."""

    requests: range
    marks: range

    @property
    def everything(self) -> int:
        """The bit mask in which all of its writes arrive."""
        return (1 << len(self.requests)) - 1

    def cut(self, kept: int = 0, torn: Torn | None = None) -> Cut:
        """Return a cut just before the next flush, which is when the most has been promised."""
        return Cut(
            requests=self.requests.stop,
            marks=self.marks.stop,
            flushed=self.requests.start,
            kept=f"{kept:x}",
            torn=torn,
        )


def split(trace: BlockTrace, in_focus: Callable[[bytes], bool]) -> list[Epoch]:
    """Return the epochs during which the subject's output is in focus.

    One during which the focus ends is cut short there, as if the run had ended.
    """
    spans = list(_focused_spans(trace, in_focus))
    epochs = []
    for epoch, span in itertools.product(_between_flushes(trace), spans):
        marks = range(max(epoch.marks.start, span.start), min(epoch.marks.stop, span.stop - 1))
        if marks.start <= marks.stop:
            ends_early = marks.stop < epoch.marks.stop
            stop = trace.marks[marks.stop].requests if ends_early else epoch.requests.stop
            epochs.append(Epoch(range(epoch.requests.start, stop), marks))
    return epochs


def _focused_spans(trace: BlockTrace, in_focus: Callable[[bytes], bool]) -> Iterator[range]:
    """Yield the ranges of moments that are in focus. A moment is the number of marks before it."""
    changes = [0, *(index + 1 for index, mark in enumerate(trace.marks) if mark.kind == "output")]
    begun_at = None
    for moment in changes:
        if in_focus(trace.output_after(moment)):
            begun_at = moment if begun_at is None else begun_at
        elif begun_at is not None:
            yield range(begun_at, moment)
            begun_at = None
    if begun_at is not None:
        yield range(begun_at, len(trace.marks) + 1)


def _between_flushes(trace: BlockTrace) -> Iterator[Epoch]:
    """A flush with no write before it changes nothing, so it ends no epoch."""
    requests_before = [mark.requests for mark in trace.marks]
    flushes = [
        index
        for index in range(trace.start, len(trace.requests))
        if trace.requests[index].kind is Kind.FLUSH
    ]
    start, first_mark = trace.start, 0
    for stop in (*flushes, len(trace.requests)):
        if stop > start or stop == len(trace.requests):
            last_mark = bisect_right(requests_before, stop)
            yield Epoch(range(start, stop), range(first_mark, last_mark))
            first_mark = bisect_left(requests_before, stop + 1)
        start = stop + 1


class LikeWrites(NamedTuple):
    """The epochs that lie deep inside a stretch in which the subject does nothing but write."""

    #: Those that come after the first few writes to a file.
    late: set[Epoch]
    #: The same without each file's last ones, which stand for the rest together with the first few.
    amid: set[Epoch]


def among_like_writes(trace: BlockTrace, epochs: list[Epoch]) -> LikeWrites:
    moments = list(_last_writes(trace.marks))
    inside: dict[Epoch, _Write] = {}
    for epoch in epochs:
        before, last = moments[epoch.marks.start], moments[epoch.marks.stop]
        if before and last and before.stretch == last.stretch:
            inside[epoch] = last
    last_writes = set({(write.stretch, write.paths): write for write in inside.values()}.values())
    late = {epoch for epoch, write in inside.items() if write.count > _FIRST_WRITES}
    return LikeWrites(late, {epoch for epoch in late if inside[epoch] not in last_writes})


@dataclass(frozen=True)
class _Write:
    """A write call: the index of the mark before its stretch, its file, and its count among that file's."""

    stretch: int
    paths: tuple[str, ...]
    count: int


def _last_writes(marks: list[Mark]) -> Iterator[_Write | None]:
    """Yield, for each moment, the last thing that the subject had done, if that was a write."""
    counts: Counter[tuple[str, ...]] = Counter()
    stretch, last = -1, None
    yield last
    for index, mark in enumerate(marks):
        if mark.action == "write":
            counts[mark.paths] += 1
            last = _Write(stretch, mark.paths, counts[mark.paths])
        elif mark.kind != "commit":
            counts.clear()
            stretch, last = index, None
        yield last
