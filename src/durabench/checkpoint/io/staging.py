"""Staging folders: the hidden folders in which other code writes what is then published.

A killed writer leaves its staging folder behind, and a later one clears it away. The folder's name
says which process it belongs to. It holds a *claim* file, which is the first thing that a clean-up
deletes. So a writer that was wrongly taken for dead finds its claim gone, and publishes nothing.
"""

import errno
import os
import re
import time
import weakref
from contextlib import suppress
from pathlib import Path

from durabench.checkpoint.io import folder_moves, new_files, trees
from durabench.checkpoint.io.directories import flush_names
from durabench.checkpoint.io.siblings import ABANDONED_AFTER_S
from durabench.checkpoint.runtime.process_identity import ProcessIdentity

CLAIM = ".durabench-claim"
_NAME = re.compile(r"\.durabench-([0-9a-f]{16})-([0-9]+)-([0-9]+)-[0-9a-f]{16}\.staging")


class StagingFolder:
    """A new staging folder in the directory. It is in use until it is discarded or forgotten."""

    def __init__(self, directory: Path) -> None:
        scope, pid, start_ticks = ProcessIdentity.current()
        name = f".durabench-{scope}-{pid}-{start_ticks}-{os.urandom(8).hex()}.staging"
        self.path = directory / name
        _in_use[name] = self
        try:
            # Until it is published, a file may lack the permissions of the one that it replaces.
            self.path.mkdir(mode=0o700)
            # After a crash the claim means nothing, so it needs no flush.
            (self.path / CLAIM).write_bytes(new_files.FILLER)
        except BaseException:
            self.discard()
            raise

    def confirm(self) -> None:
        """Raise if a clean-up has begun on this folder."""
        if not trees.mode_of(self.path / CLAIM):
            raise OSError(
                errno.ESTALE,
                "Another process removed the staging folder during the save. Nothing was published",
                str(self.path),
            )

    def discard(self, *, published: bool = False) -> None:
        """Delete what is left, as far as possible. A later ``recover`` deals with the rest."""
        with suppress(OSError):
            (trees.delete if published else _delete)(self.path)
        _in_use.pop(self.path.name, None)


_in_use: weakref.WeakValueDictionary[str, StagingFolder] = weakref.WeakValueDictionary()


def recover(directory: Path) -> list[Path]:
    """Finish the moves that a crash cut short, and return their targets. Clear abandoned folders."""
    finished = []
    for name in trees.names_in(directory):
        if not (match := _NAME.fullmatch(name)):
            continue
        folder, writer = directory / name, ProcessIdentity(match[1], int(match[2]), int(match[3]))
        running = name in _in_use if writer == ProcessIdentity.current() else writer.is_running()
        if running or not trees.is_folder(folder):
            continue
        # Another user's staging folder cannot be read, and is theirs to finish.
        if os.access(folder, os.X_OK) and folder_moves.is_unfinished(folder):
            finished.append(folder_moves.finish(folder))
        with suppress(OSError):
            if running is False or _is_old(folder):
                _delete(folder)
    return finished


def _is_old(folder: Path) -> bool:
    paths = [folder, *(folder / name for name in trees.files_under(folder))]
    return time.time() - max(path.lstat().st_mtime for path in paths) > ABANDONED_AFTER_S


def _delete(folder: Path) -> None:
    if folder_moves.is_unfinished(folder):
        return
    (folder / CLAIM).unlink(missing_ok=True)
    if trees.names_in(folder):
        # After an exchange, this is the old version. It must stay until the exchange is durable.
        flush_names(folder.parent)
        flush_names(folder)
    trees.delete(folder)
