"""Takes back the changes of name that a directory's flush was to keep, as one that really fails may do.

The names that were changed since the directory's last good flush are *lost*. A second flush does not
bring them back, just as it does not bring back a file's data: they must be changed again. But a save
that raises has done all that it can, so after one any good flush of the directory will do. It also will
for a file that was still empty, and has since been written and flushed, as a new SQLite database is.

Names from earlier saves count as durable: whether they really are is for a power cut to find out.
"""

import itertools
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from durabench.engines.live.flushed_copies import unless_gone
from durabench.engines.live.mirror import Mirror
from durabench.system.linux.fuse_limits import unless_refused
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.calls import FileCall


@dataclass
class NameChange:
    """One name that was made, replaced or deleted. Its paths follow later renames of its folders."""

    path: Path
    #: Where a rename took the file from, and a copy of whatever had the name before.
    source: Path | None
    earlier: Path | None
    deletes: bool = False
    lost: bool = False
    #: It is the name of a new file, which was still empty when the flush failed.
    was_empty: bool = False
    #: No flush has failed for it, and the file itself has been flushed since the directory's was left out.
    flushed_itself: bool = False
    #: A later save made it, and it took the name from a file, of which there is no copy.
    for_good: bool = False

    @property
    def names(self) -> set[Path]:
        return {self.path, self.source or self.path}


class FlushedNames:
    """Keeps what is needed to undo each change of name that no flush has covered yet."""

    def __init__(self, directory: Path, copies: Path, mirror: Mirror | None = None) -> None:
        self._mirror = mirror
        self._directory = directory.resolve()
        self._copies = copies
        self._numbers = itertools.count()
        self._changes: list[NameChange] = []
        #: The lost changes that a good flush has covered since their save raised.
        self._mended: list[NameChange] = []
        self._save = 0
        #: The directory that could not be flushed in this save, until a later flush of it succeeds.
        self._unflushed: Path | None = None
        self._save_ended = self._raised = False
        copies.mkdir()

    def before(self, call: FileCall, save: int) -> None:
        """Note a call that is about to be allowed. Pass every such call."""
        self._enter(save)
        path = call.places[-1]
        with unless_gone():
            if call.flushes_everything:
                self._flushed(None)
            elif call.action == "flush":
                self._renew(path)
                self._flushed(path)
            elif call.action == "rename":
                self._rename(call.places[0], path, call.exchanges)
            elif call.action == "delete" and not _holds_names(path):
                self._changes = [c for c in self._changes if c.path.parent != path]
                self._add(path, deletes=True)
            elif call.action in ("open", "link", "mkdir") and not os.path.lexists(path):
                self._add(path)

    def fail(self, call: FileCall, save: int) -> None:
        """Note a call that is about to be failed: a flush, or the open that comes before one."""
        self._enter(save)
        if call.action in ("flush", "read") and call.places[0].is_dir():
            self._unflushed = call.places[0]
        for change in self._changes:
            if call.flushes_everything or change.path.parent == call.places[0]:
                is_new = not (change.source or change.earlier)
                change.lost |= call.action == "flush"
                change.was_empty = is_new and _size_of(change.path) == 0

    def end_save(self, raised: bool) -> None:
        """Note that the save in which the error struck, or a later one, has ended."""
        self._settle(None)
        self._save_ended, self._raised = True, raised

    def lost(self) -> list[NameChange]:
        """Return the changes that ``take_back`` must undo, if the run is judged as it stands now."""
        if self._save_ended:
            self._settle(None)
        lost_names = {name for change in self._changes if change.lost for name in change.names}
        undone = [
            replace(change)
            for change in self._changes
            if change.names & lost_names or change.path.parent == self._unflushed
        ]
        # A flush that was only left out destroys nothing. It is held against a saver only if it
        # was to keep a name that leads to data. That spares SQLite, which goes on without the flush
        # after a deletion, and before it has written to a new database.
        last_changes = {change.path: change for change in undone}.values()
        keeps_a_name = any(not (c.deletes or c.flushed_itself) for c in last_changes)
        return undone if keeps_a_name or any(change.lost for change in undone) else []

    def lost_in_a_power_cut(self) -> list[NameChange]:
        """Return what a cut would undo now, if a later save has deleted while names are still lost.

        That save may have counted on the failed one's checkpoint. Its deletions are kept. A second
        flush is not enough to delete on, so it counts only once the save's own names are durable.
        """
        later = [change for change in self._changes if not change.lost]
        mended = [] if all(change.deletes for change in later) else self._mended
        any_lost = mended or len(later) < len(self._changes)
        if not (any_lost and any(change.deletes for change in later)):
            return []
        return [replace(change) for change in (*mended, *self._changes) if not change.for_good]

    def _enter(self, save: int) -> None:
        if save != self._save:
            self._save = save
            self._settle(None)

    def _renew(self, path: Path) -> None:
        """Let the next good flush of its directory keep the name of a file that has its first data."""
        for change in self._changes:
            if change.path == path and change.was_empty and _size_of(path):
                change.flushed_itself = not change.lost
                change.lost = change.was_empty = False

    def _flushed(self, directory: Path | None) -> None:
        if self._raised:
            for change in self._changes:
                if change.lost and directory in (None, change.path.parent):
                    change.lost = False
                    self._mended.append(replace(change))
        self._settle(directory)

    def _settle(self, directory: Path | None) -> None:
        """Count the names in one directory as durable, or with ``None`` in all, unless they are lost."""
        if directory in (None, self._unflushed):
            self._unflushed = None
        kept: list[NameChange] = []
        changed_again: set[Path] = set()
        for change in reversed(self._changes):
            if not change.lost and directory in (None, change.path.parent):
                changed_again |= change.names
            elif not (change.lost and change.path in changed_again):
                kept.append(change)
        self._changes = kept[::-1]

    def _rename(self, source: Path, path: Path, exchanges: bool) -> None:
        if source == path or not os.path.lexists(source):
            return
        if not path.is_relative_to(self._directory):
            self._add(source)
            return
        self._add(path, source if source.is_relative_to(self._directory) else None)
        if exchanges:
            self._follow({source: path, path: source})
        elif not _holds_names(path):
            # A rename onto a folder that holds names fails, and then nothing moves.
            self._follow({source: path})

    def _add(self, path: Path, source: Path | None = None, deletes: bool = False) -> None:
        if not path.parent.is_relative_to(self._directory):
            return
        self._mended = [change for change in self._mended if change.path != path]
        earlier = None
        # What a later save replaces or deletes is never brought back.
        for_good = self._save_ended and (deletes or os.path.lexists(path))
        if os.path.lexists(path) and not for_good:
            earlier = self._copies / str(next(self._numbers))
            if not _copy(path, earlier, self._mirror):
                return
        self._changes.append(NameChange(path, source, earlier, deletes, for_good=for_good))

    def _follow(self, moves: dict[Path, Path]) -> None:
        _follow([*self._mended, *self._changes], moves)
        if self._unflushed:
            self._unflushed = _moved(self._unflushed, moves)


def take_back(changes: list[NameChange]) -> None:
    """Undo the changes, in a directory that is as it was when they were listed."""
    left = [replace(change) for change in changes]
    while left:
        change = left.pop()
        path, source = change.path, change.source
        with unless_gone():
            free = source and source.parent.is_dir() and not os.path.lexists(source)
            if source and free and os.path.lexists(path):
                shutil.move(path, source)
                _follow(left, {path: source})
            if os.path.lexists(path):
                remove_tree(path)
            if change.earlier:
                _copy(change.earlier, path)


def _copy(path: Path, copy: Path, mirror: Mirror | None = None) -> bool:
    """Copy a folder, a file or a symbolic link. Return false for anything else."""
    if _is_folder(path):
        copy.mkdir()
        for child in path.iterdir():
            _copy(child, copy / child.name, mirror)
    elif mirror and path.is_file() and not path.is_symlink():
        copy.write_bytes(mirror.read(path))
    elif path.is_file() or path.is_symlink():
        shutil.copyfile(path, copy, follow_symlinks=False)
    else:
        return False
    with unless_refused():
        shutil.copystat(path, copy, follow_symlinks=False)
    return True


def _follow(changes: list[NameChange], moves: dict[Path, Path]) -> None:
    """Keep the paths of all that lies in a folder true when that folder moves."""
    for change in changes:
        change.path = _moved(change.path.parent, moves) / change.path.name
        if change.source:
            change.source = _moved(change.source.parent, moves) / change.source.name


def _moved(folder: Path, moves: dict[Path, Path]) -> Path:
    for old, new in moves.items():
        if folder.is_relative_to(old):
            return new / folder.relative_to(old)
    return folder


def _size_of(path: Path) -> int | None:
    """Return the size of a file, or ``None`` for anything else."""
    with unless_gone():
        return path.stat().st_size if path.is_file() else None
    return None


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _holds_names(path: Path) -> bool:
    return _is_folder(path) and any(path.iterdir())
