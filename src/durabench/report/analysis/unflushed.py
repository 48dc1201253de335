"""Follows a trial's calls, to learn what the writer had written, renamed, deleted and flushed.

The saves of a trial are numbered from 1 as they begin. Whatever was there before the first one belongs
to save 0. An audited program does not say where its saves begin, so its whole run is save 1. All paths
are relative to the checkpoint directory, which is itself ``.``.
"""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from durabench.records.schema import Event

_CALLS_THAT_FLUSH_EVERYTHING = ("sync", "syncfs")
#: This call only starts write-back, and promises nothing after a power cut.
_CALL_THAT_KEEPS_NOTHING = "sync_file_range"
#: These system calls take their bytes from another file. ``shutil`` and ``cp`` use them.
CALLS_THAT_COPY = ("sendfile", "copy_file_range", "clone")


@dataclass(eq=False)
class TracedFile:
    """A file or folder that the trial's calls touched. It stays the same object through a rename."""

    #: The path under which the trial first touched it.
    first_path: str
    #: The first and the last save that touched it.
    made_by: int
    written_by: int
    #: The position at which it was last opened or emptied.
    opened_at: int
    #: The positions of its last write and its last flush, or 0 if it has had none.
    written_at: int = 0
    flushed_at: int = 0
    #: The number that the engine gave it, if the engine gives any.
    number: int | None = None
    has_data: bool = False
    #: The last save that flushed it.
    flushed_by: int | None = None
    #: It has a write that no flush followed. The next two say more about such a write.
    unflushed: bool = False
    written_after_flush: bool = False
    renamed_unflushed: bool = False
    #: Its earlier contents were written over, with no rename or deletion in between.
    overwritten: bool = False
    #: Its last write copied bytes from another file.
    copied: bool = False
    #: It came by a rename from a path that no event shows, so nothing is known about its data.
    unseen: bool = False


class NewName(NamedTuple):
    """A directory entry that a save made, either by creating a file or by renaming one."""

    save: int
    position: int
    by_rename: bool = False
    #: It came from opening a file, which may have been there already unless the model recorded it.
    by_open: bool = False


class Deletion(NamedTuple):
    """A file or folder that was deleted or moved aside, with the saves that wrote and removed it."""

    path: str
    written_by: int
    deleted_by: int
    position: int
    #: It was renamed, and the events do not show whether it was ever inside the directory.
    unseen: bool = False


@dataclass
class UnflushedState:
    """What a trial's calls had done to the directory by some moment, and what was not yet flushed."""

    #: The save that began last.
    save: int = 0
    saves_acked: int = 0
    #: The training step of each save.
    steps: dict[int, int] = field(default_factory=dict)
    files: dict[str, TracedFile] = field(default_factory=dict)
    #: The new names whose directory has not been flushed since.
    unflushed_names: dict[str, NewName] = field(default_factory=dict)
    deletions: list[Deletion] = field(default_factory=list)
    #: The deletions whose directory has not been flushed since.
    unflushed_deletions: list[Deletion] = field(default_factory=list)
    #: Every path at which a file was overwritten.
    overwritten: set[str] = field(default_factory=set)
    #: For each path, the saves that renamed something to it.
    renamed_to: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    #: The two paths of the last call, if it was a rename.
    just_renamed: list[str] = field(default_factory=list)

    def follow(self, event: Event) -> None:
        """Take the trial's next event into account."""
        if event.kind == "begin":
            self.save += 1
            self.steps[self.save] = event.step or 0
        elif event.kind == "ack":
            self.saves_acked += 1
        elif event.kind == "commit":
            self._flush_every_name()
        if event.kind != "call" or not event.paths or event.action == "read":
            return
        path, repeated = event.paths[-1], self.just_renamed
        self.just_renamed = event.paths if event.action == "rename" else []
        if event.action in ("open", "mkdir"):
            self._open(path, event)
        elif event.action in ("write", "resize"):
            self._write(path, event)
        elif event.action == "flush" and event.call != _CALL_THAT_KEEPS_NOTHING:
            self._flush(path, event)
        elif event.action == "link":
            self._link(event.paths[0], path, event)
        elif event.action == "rename":
            # ``mv`` first tries a rename that refuses to replace a file, and then repeats it.
            if event.paths == repeated:
                self.unflushed_names[path] = NewName(self.save, event.position, by_rename=True)
            else:
                self._rename(event.paths[0], path, event)
        elif event.action == "delete":
            self.unflushed_deletions.append(self._note_deletion(path, event))
            self._forget(path)

    def _touch(self, path: str, event: Event) -> TracedFile:
        if path not in self.files:
            self.files[path] = TracedFile(path, self.save, self.save, event.position)
            # A file that has contents to overwrite was there before the trial.
            if event.overwrites:
                self.files[path].made_by = 0
            elif event.action not in ("write", "resize"):
                by_open = event.action == "open"
                self.unflushed_names[path] = NewName(self.save, event.position, by_open=by_open)
        self.files[path].written_by = self.save
        return self.files[path]

    def _open(self, path: str, event: Event) -> None:
        self._touch(path, event).opened_at = event.position

    def _write(self, path: str, event: Event) -> None:
        file = self._touch(path, event)
        if event.overwrites is None:
            # The engine cannot tell, so a file that is written again is taken to be written over.
            opened_again = file.has_data and file.opened_at > file.written_at
            overwrites = opened_again or (file.has_data and file.made_by < self.save)
        else:
            # A writer may go back over its own new file, as when it fills in a header last.
            overwrites = event.overwrites and (file.made_by < self.save or event.action == "resize")
        if overwrites:
            file.overwritten = True
            self.overwritten.add(path)
        if event.overwrites and event.action == "resize":
            file.opened_at = event.position
        file.written_after_flush = file.flushed_by == self.save and file.flushed_at > file.opened_at
        file.has_data = file.unflushed = True
        file.written_at, file.number = event.position, event.file
        file.copied = event.call in CALLS_THAT_COPY

    def _flush(self, path: str, event: Event) -> None:
        flushed = [self.files[path]] if path in self.files else []
        if event.call in _CALLS_THAT_FLUSH_EVERYTHING:
            flushed = list(self.files.values())
            self._flush_every_name()
        for file in flushed:
            file.unflushed = file.written_after_flush = file.renamed_unflushed = False
            file.flushed_by, file.flushed_at = self.save, event.position
        # The events do not say which paths are directories, so any that has no data may be one.
        if self._has_data(path):
            return
        self.unflushed_deletions = [d for d in self.unflushed_deletions if parent(d.path) != path]
        self.unflushed_names = {
            name: new for name, new in self.unflushed_names.items() if parent(name) != path
        }

    def _has_data(self, path: str) -> bool:
        return path in self.files and self.files[path].has_data

    def _flush_every_name(self) -> None:
        self.unflushed_names.clear()
        self.unflushed_deletions.clear()

    def _link(self, old: str, new: str, event: Event) -> None:
        self._open(new, event)
        if old != new and old in self.files:
            self.files[new] = self.files[old]
            self.files[new].renamed_unflushed = self.files[new].unflushed

    def _rename(self, old: str, new: str, event: Event) -> None:
        paths = [old] if self._has_data(old) else [p for p in self.files if within(p, old)]
        moved = [self.files[path] for path in paths]
        if all(file.written_by < self.save for file in moved):
            # For a loader that knows only one name, an earlier checkpoint moved aside is deleted.
            self._note_deletion(old, event, unseen=not moved)
        self._forget(new)
        for path in paths:
            new_path = new + path[len(old) :]
            self.files[new_path] = self.files.pop(path)
            if path in self.unflushed_names:
                self.unflushed_names[new_path] = self.unflushed_names.pop(path)
        if not moved:
            self._touch(new, event).unseen = True
        for file in moved:
            file.renamed_unflushed = file.unflushed and file.written_by == self.save
        self.unflushed_names[new] = NewName(self.save, event.position, by_rename=True)
        self.renamed_to[new].add(self.save)

    def _note_deletion(self, path: str, event: Event, unseen: bool = False) -> Deletion:
        written_by = self.files[path].written_by if path in self.files else 0
        self.deletions.append(Deletion(path, written_by, self.save, event.position, unseen))
        return self.deletions[-1]

    def _forget(self, path: str) -> None:
        self.unflushed_names.pop(path, None)
        self.files.pop(path, None)


def shows_saves(events: Sequence[Event]) -> bool:
    """Return whether a trial's events say where each save begins. An audited program's do not."""
    return any(event.kind == "begin" for event in events)


def without_reads(events: Sequence[Event]) -> list[Event]:
    """Return the events less the reads, which change nothing that a crash can lose."""
    return [event for event in events if event.action != "read"]


def unflushed_after(events: Sequence[Event], saves_known: bool = True) -> UnflushedState:
    """``saves_known`` is false for a trial whose events do not say where each save begins."""
    state = UnflushedState(save=0 if saves_known else 1)
    for event in events:
        state.follow(event)
    return state


def parent(path: str) -> str:
    return posixpath.dirname(path) or "."


def with_parents(path: str) -> list[str]:
    """Return each folder that the path lies in, and then the path itself."""
    return list(itertools.accumulate(path.split("/"), posixpath.join))


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")
