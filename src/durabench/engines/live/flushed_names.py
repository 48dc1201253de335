"""Takes back the changes of name that a directory's flush was to keep, as one that really fails may do.

Only that directory's own names go back, and only as far as its last flush that succeeded. Names from
earlier saves count as durable: whether they really are is for a power cut to find out.
"""

import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from durabench.engines.live.flushed_copies import unless_gone
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.calls import FileCall


@dataclass
class _NameChange:
    """One name that was made, replaced or deleted. Its paths follow later renames of its folders."""

    path: Path
    #: Where a rename took the file from, and a copy of whatever had the name before.
    source: Path | None
    earlier: Path | None


class FlushedNames:
    """Keeps what is needed to undo each change of name that no flush has covered yet."""

    def __init__(self, directory: Path, copies: Path) -> None:
        self._directory = directory.resolve()
        self._copies = copies
        self._numbers = itertools.count()
        self._changes: list[_NameChange] = []
        self._step = 0
        #: The directory whose flush was failed, until a later flush of it makes up for that.
        self._failed: Path | None = None
        self._all_failed = False
        copies.mkdir()

    def before(self, call: FileCall, step: int) -> None:
        """Note a call that is about to be allowed. Pass every such call."""
        self._enter(step)
        path = call.places[-1]
        with unless_gone():
            if call.flushes_everything:
                self._forget(None)
            elif call.action == "flush":
                self._forget(path)
            elif call.action == "rename":
                self._rename(call.places[0], path, call.exchanges)
            elif call.action == "delete" and not _holds_names(path):
                self._forget(path)
                self._add(path)
            elif call.action in ("open", "link", "mkdir") and not os.path.lexists(path):
                self._add(path)

    def fail(self, call: FileCall, step: int) -> None:
        """Note the call that is about to be failed."""
        self._enter(step)
        if call.action == "flush":
            self._failed, self._all_failed = call.places[0], call.flushes_everything

    def take_back(self) -> None:
        """Undo what the failed flush was to keep. The writer must have ended."""
        for change in reversed(self._changes):
            if self._all_failed or change.path.parent == self._failed:
                with unless_gone():
                    self._undo(change)

    def _enter(self, step: int) -> None:
        if step != self._step:
            self._step = step
            self._forget(None)

    def _forget(self, flushed: Path | None) -> None:
        """Count the names in one directory as durable, or with ``None`` the names in all."""
        if flushed is None or (flushed == self._failed and not self._all_failed):
            self._failed, self._all_failed = None, False
        kept = []
        for change in self._changes:
            if flushed not in (None, change.path.parent):
                kept.append(change)
            elif change.earlier:
                remove_tree(change.earlier)
        self._changes = kept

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

    def _add(self, path: Path, source: Path | None = None) -> None:
        if not path.parent.is_relative_to(self._directory):
            return
        earlier = None
        if os.path.lexists(path):
            earlier = self._copies / str(next(self._numbers))
            if _is_folder(path):
                shutil.copytree(path, earlier, symlinks=True)
            elif path.is_file() or path.is_symlink():
                shutil.copy2(path, earlier, follow_symlinks=False)
            else:
                return
        self._changes.append(_NameChange(path, source, earlier))

    def _follow(self, moves: dict[Path, Path]) -> None:
        """Keep the paths of all that lies in a folder true when that folder moves."""

        def moved(folder: Path) -> Path:
            for old, new in moves.items():
                if folder.is_relative_to(old):
                    return new / folder.relative_to(old)
            return folder

        for change in self._changes:
            change.path = moved(change.path.parent) / change.path.name
            if change.source:
                change.source = moved(change.source.parent) / change.source.name
        if self._failed:
            self._failed = moved(self._failed)

    def _undo(self, change: _NameChange) -> None:
        path, source = change.path, change.source
        free = source and source.parent.is_dir() and not os.path.lexists(source)
        if source and free and os.path.lexists(path):
            shutil.move(path, source)
            self._follow({path: source})
        if os.path.lexists(path):
            remove_tree(path)
        if change.earlier:
            # Unlike a rename, this works on a target that refuses to rename.
            shutil.move(change.earlier, path)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _holds_names(path: Path) -> bool:
    return _is_folder(path) and any(path.iterdir())
