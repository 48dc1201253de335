"""Takes away a file's unflushed data, as a flush or close that really fails may do.

An injected error only changes what the call returns, and leaves the data in the page cache. If the
data stayed, a writer could pass by ignoring the error, or by flushing again until it succeeds.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from durabench.system.syscalls.calls import FileCall


class FlushedCopies:
    """Keeps a copy of each file in a directory as it was when it was last flushed."""

    def __init__(self, directory: Path, copies: Path) -> None:
        self._directory = directory
        self._copies = copies
        copies.mkdir()
        self._remember_all()

    def before(self, call: FileCall) -> None:
        """Update the copies for a call that is about to be allowed. Pass every such call."""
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
            # If the file is shorter than its copy, it has been truncated, or it is a new file with
            # a reused inode number. Either way, the rest of the copy must not come back.
            os.truncate(copy, min(copy.stat().st_size, file.stat().st_size))

    def discard(self, call: FileCall) -> None:
        """Put the call's file back as it was last flushed, padded with zeros to its present size."""
        file = call.descriptor or self._directory / call.paths[0]
        if not file.is_file() or _is_synchronous(call):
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


def _is_synchronous(call: FileCall) -> bool:
    """Return whether the call's file was opened so that every write flushes its own data."""
    if call.descriptor is None:
        return False
    _, flags = call.notification.position_and_flags()
    return bool(flags & os.O_DSYNC)
