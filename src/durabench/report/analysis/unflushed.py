"""Follows a trial's calls, to learn what the writer had written, renamed, deleted and flushed.

The saves of a trial are numbered from 1 as they begin. Whatever was there before the first one belongs
to save 0. All paths are relative to the checkpoint directory, which is itself ``.``.
"""

import itertools
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from durabench.records.schema import Event

_T = TypeVar("_T")


class NewName(NamedTuple):
    """A directory entry that a save made, either by creating a file or by renaming one."""

    save: int
    by_rename: bool = False


class Deletion(NamedTuple):
    """A file or folder that was deleted or moved aside, with the saves that wrote and removed it."""

    path: str
    written_by: int
    deleted_by: int


@dataclass
class UnflushedState:
    """What a trial's calls had done to the directory by some moment, and what was not yet flushed."""

    saves_begun: int = 0
    saves_acked: int = 0
    #: Each file or folder that the trial made or wrote, and the last save that did so.
    written: dict[str, int] = field(default_factory=dict)
    #: Each file that was flushed, and the last save that did so.
    flushed: dict[str, int] = field(default_factory=dict)
    #: Each file with a write that no flush followed, and the save that wrote it.
    unflushed_files: dict[str, int] = field(default_factory=dict)
    #: The unflushed files that were also renamed.
    renamed_unflushed: dict[str, int] = field(default_factory=dict)
    #: The unflushed files that one save flushed, and then wrote to again.
    written_after_flush: dict[str, int] = field(default_factory=dict)
    #: The new names whose directory has not been flushed since.
    unflushed_names: dict[str, NewName] = field(default_factory=dict)
    #: The deleted names whose directory has not been flushed since.
    unflushed_deletions: list[str] = field(default_factory=list)
    deletions: list[Deletion] = field(default_factory=list)
    #: The files that two saves wrote under one name, with no rename or deletion in between.
    overwritten: set[str] = field(default_factory=set)
    #: Every name that a rename took away or made.
    renamed_names: set[str] = field(default_factory=set)
    #: Each file that was given data, and the first save that did so.
    _first_data_from: dict[str, int] = field(default_factory=dict)

    def follow(self, event: Event) -> None:
        """Take the trial's next event into account."""
        if event.kind == "begin":
            self.saves_begun += 1
        elif event.kind == "ack":
            self.saves_acked += 1
        if event.kind != "call" or not event.paths:
            return
        path = event.paths[-1]
        if event.action in ("open", "mkdir", "link"):
            self._touch(path)
        elif event.action in ("write", "resize"):
            self._write(path)
        elif event.action == "flush":
            self._flush(path)
        elif event.action == "rename":
            self._rename(event.paths[0], path)
        elif event.action == "delete":
            self._note_deletion(path)
            self.unflushed_deletions.append(path)
            self._forget(path)

    def _touch(self, path: str) -> None:
        if path not in self.written:
            self.unflushed_names[path] = NewName(self.saves_begun)
        self.written[path] = self.saves_begun

    def _write(self, path: str) -> None:
        save = self.saves_begun
        self._touch(path)
        self.unflushed_files[path] = save
        if self.flushed.get(path) == save:
            self.written_after_flush[path] = save
        if self._first_data_from.setdefault(path, save) != save:
            self.overwritten.add(path)

    def _flush(self, path: str) -> None:
        for table in self._tables_of_unflushed_files:
            table.pop(path, None)
        if path in self._first_data_from:
            self.flushed[path] = self.saves_begun
            return
        # The events do not say which paths are directories, so one with no data is taken for one.
        self.unflushed_deletions = [n for n in self.unflushed_deletions if parent(n) != path]
        self.unflushed_names = {
            n: new for n, new in self.unflushed_names.items() if parent(n) != path
        }

    def _rename(self, old: str, new: str) -> None:
        self.renamed_names |= {old, new}
        if old not in self.written or self.written[old] < self.saves_begun:
            # For a loader that knows only one name, an earlier checkpoint moved aside is deleted.
            self._note_deletion(old)
        self._forget(new)
        for table in self._tables_of_files:
            _move(table, old, new)
        _move(self.unflushed_names, old, new)
        self.unflushed_names[new] = NewName(self.saves_begun, by_rename=True)
        self.renamed_unflushed |= {n: s for n, s in self.unflushed_files.items() if _within(n, new)}

    def _note_deletion(self, path: str) -> None:
        self.deletions.append(Deletion(path, self.written.get(path, 0), self.saves_begun))

    def _forget(self, path: str) -> None:
        self.unflushed_names.pop(path, None)
        for table in self._tables_of_files:
            table.pop(path, None)

    @property
    def _tables_of_unflushed_files(self) -> list[dict[str, int]]:
        return [self.unflushed_files, self.renamed_unflushed, self.written_after_flush]

    @property
    def _tables_of_files(self) -> list[dict[str, int]]:
        return [self.written, self._first_data_from, self.flushed, *self._tables_of_unflushed_files]


def unflushed_after(events: Sequence[Event]) -> UnflushedState:
    state = UnflushedState()
    for event in events:
        state.follow(event)
    return state


def parent(path: str) -> str:
    return posixpath.dirname(path) or "."


def with_parents(path: str) -> list[str]:
    """Return each folder that the path lies in, and then the path itself."""
    return list(itertools.accumulate(path.split("/"), posixpath.join))


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def _move(table: dict[str, _T], old: str, new: str) -> None:
    """Rename a key of the table, along with the keys of everything inside it."""
    for name in [name for name in table if _within(name, old)]:
        table[new + name[len(old) :]] = table.pop(name)
