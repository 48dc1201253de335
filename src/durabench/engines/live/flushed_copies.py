"""Takes away a file's unflushed data, as a flush or close that really fails may.

An injected error leaves the data in the cache. Without this, a writer that ignores the error, or that
flushes again and is told that all is well, would pass.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from durabench.system.syscalls.calls import FileCall, position_and_flags


class FlushedCopies:
    """A copy of each file as it was when last flushed."""

    def __init__(self, directory: Path, copies: Path) -> None:
        self._directory = directory
        self._copies = copies
        copies.mkdir()
        self._remember_all()

    def before(self, call: FileCall) -> None:
        """Call it for every call that is about to be allowed."""
        file = call.descriptor
        if call.notification.name == "syncfs":
            self._remember_all()
        elif call.notification.name == "msync":
            self._remember(self._directory / call.paths[0])
        elif file is None or not file.is_file():
            return
        elif call.notification.name in ("fsync", "fdatasync"):
            self._remember(file)
        elif call.action in ("write", "resize") and (copy := self._copy_of(file)).exists():
            # Truncated since, or a new file under an old inode number: those bytes are gone.
            os.truncate(copy, min(copy.stat().st_size, file.stat().st_size))

    def discard(self, call: FileCall) -> None:
        """Puts the file back as last flushed, with zeros up to its present size."""
        file = call.descriptor or self._directory / call.paths[0]
        if not file.is_file() or (call.descriptor and _writes_through(call.descriptor)):
            return
        copy = self._copy_of(file)
        size_bytes = file.stat().st_size
        with file.open("r+b") as live:
            live.truncate(0)
            with suppress(FileNotFoundError), copy.open("rb") as flushed:
                shutil.copyfileobj(flushed, live)
            live.truncate(size_bytes)

    def _remember_all(self) -> None:
        for path in self._directory.rglob("*"):
            self._remember(path)

    def _remember(self, file: Path) -> None:
        with suppress(FileNotFoundError):
            if file.is_file():
                shutil.copyfile(file, self._copy_of(file))

    def _copy_of(self, file: Path) -> Path:
        return self._copies / str(file.stat().st_ino)


def _writes_through(descriptor: Path) -> bool:
    return bool(position_and_flags(descriptor)[1] & os.O_DSYNC)
