"""Follows a trial's calls up to a fault, to learn what the writer had left exposed at that moment."""

import bisect
import itertools
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from durabench.records.schema import Event, Outcome

_T = TypeVar("_T")


@dataclass
class UnflushedState:
    """Saves are numbered as they begin. What was there before the first belongs to save 0."""

    begun: int = 0
    acked: int = 0
    #: Each file or folder that the trial made or wrote, and the last save that did so.
    written: dict[str, int] = field(default_factory=dict)
    #: Files with writes that no flush followed.
    unflushed: dict[str, int] = field(default_factory=dict)
    #: Those of them that were renamed in that condition.
    renamed_early: dict[str, int] = field(default_factory=dict)
    #: Names whose directory was not flushed afterwards: how each came to be, and in which save.
    unlisted: dict[str, tuple[str, int]] = field(default_factory=dict)
    #: Each deleted name, the save that it belonged to, and the save that deleted it.
    deleted: list[tuple[str, int, int]] = field(default_factory=list)
    #: Files that two saves wrote under one name, with no rename or delete in between.
    rewritten: set[str] = field(default_factory=set)
    #: Names that were renamed away, and so were only for staging.
    staged: set[str] = field(default_factory=set)
    #: Names that came to be by a rename, and so all at once.
    published: set[str] = field(default_factory=set)
    #: Each file that was flushed, and the last save that did so.
    flushed: dict[str, int] = field(default_factory=dict)
    #: Files that were written to again after their last flush, within one save.
    flushed_early: dict[str, int] = field(default_factory=dict)
    #: Deleted names whose directory was not flushed afterwards.
    undeleted: list[str] = field(default_factory=list)
    _filled: dict[str, int] = field(default_factory=dict)

    def follow(self, event: Event) -> None:
        self.begun += event.kind == "begin"
        self.acked += event.kind == "ack"
        if event.kind != "call" or not event.paths:
            return
        path = event.paths[-1]
        if event.action in ("open", "mkdir", "link", "write", "resize"):
            self._change(path, event.action)
        elif event.action == "flush":
            self._flush(path)
        elif event.action == "rename":
            self._rename(event.paths[0], path)
        elif event.action == "delete":
            self.deleted.append((path, self.written.get(path, 0), self.begun))
            self.undeleted.append(path)
            self._forget(path)

    def _change(self, path: str, action: str) -> None:
        if path not in self.written:
            self.unlisted[path] = ("creation", self.begun)
        self.written[path] = self.begun
        if action in ("write", "resize"):
            self.unflushed[path] = self.begun
            if self.flushed.get(path) == self.begun:
                self.flushed_early[path] = self.begun
            if self._filled.setdefault(path, self.begun) != self.begun:
                self.rewritten.add(path)

    def _flush(self, path: str) -> None:
        self.unflushed.pop(path, None)
        self.renamed_early.pop(path, None)
        self.flushed_early.pop(path, None)
        if path in self._filled:
            self.flushed[path] = self.begun
        else:
            self.undeleted = [name for name in self.undeleted if parent(name) != path]
            self.unlisted = {
                name: how for name, how in self.unlisted.items() if parent(name) != path
            }

    def _rename(self, old: str, new: str) -> None:
        self.staged.add(old)
        if old not in self.written or self.written[old] < self.begun:
            # An earlier checkpoint moved aside is as good as gone, for a loader that knows one name.
            self.deleted.append((old, self.written.get(old, 0), self.begun))
        self._forget(new)
        self.published.add(new)
        for table in self._by_file:
            _move(table, old, new)
        _move(self.unlisted, old, new)
        self.unlisted[new] = ("rename", self.begun)
        self.renamed_early |= {n: save for n, save in self.unflushed.items() if _within(n, new)}

    def _forget(self, path: str) -> None:
        self.unlisted.pop(path, None)
        for table in self._by_file:
            table.pop(path, None)

    @property
    def _by_file(self) -> list[dict[str, int]]:
        flushes = [self.unflushed, self.renamed_early, self.flushed, self.flushed_early]
        return [self.written, self._filled, *flushes]


def parent(path: str) -> str:
    return posixpath.dirname(path) or "."


def lineage(path: str) -> list[str]:
    """The path, and each folder that it lies in."""
    return list(itertools.accumulate(path.split("/"), posixpath.join))


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def _move(table: dict[str, _T], old: str, new: str) -> None:
    for name in [name for name in table if _within(name, old)]:
        table[new + name[len(old) :]] = table.pop(name)


def exposure_after(events: Sequence[Event]) -> UnflushedState:
    exposure = UnflushedState()
    for event in events:
        exposure.follow(event)
    return exposure


class EventIndex:
    """Places a trial's crash states among its events."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._positions = list(itertools.accumulate((event.position for event in events), max))
        self._acks = {event.label: n for n, event in enumerate(events, 1) if event.kind == "ack"}

    def events_before(self, outcome: Outcome) -> int:
        """How many had happened. Where position and acknowledged step disagree, the step decides.

        A disk stays as it is until its next flush, so a state may answer for a later acknowledgement;
        and a call that was made to fail shares its position with one that never came.
        """
        if outcome.position is None:
            return 0
        count = bisect.bisect_right(self._positions, outcome.position)
        if outcome.acked_step is None:
            return count
        given, owed = (self._acks.get(f"step {outcome.acked_step + n}") for n in (0, 1))
        return max(min(count, owed - 1) if owed else count, given or 0)
