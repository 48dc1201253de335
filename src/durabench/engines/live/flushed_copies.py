"""Takes away a file's unflushed data, as a flush or close that really fails may do.

An injected error only changes what the call returns, and leaves the data in the page cache. If the
data stayed, a writer could pass by ignoring the error, or by flushing again until it succeeds.

Data is flushed by ``fsync``, ``fdatasync``, ``msync``, ``syncfs`` and ``sync``. A *synchronous* write,
made with ``O_SYNC``, ``O_DSYNC``, ``RWF_SYNC`` or ``RWF_DSYNC``, flushes its own bytes and no others.
"""

import errno
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from durabench.records.sizes import MIB
from durabench.system.syscalls.arguments import write_length_bytes, write_target
from durabench.system.syscalls.calls import FileCall

#: On a network or FUSE mount, a deleted file that is still open gives ESTALE.
_GONE = (errno.ENOENT, errno.ESTALE, errno.ESRCH)


@contextmanager
def unless_gone() -> Iterator[None]:
    """End the block quietly if its file or thread has gone, as another thread may arrange at any time."""
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise


class FlushedCopies:
    """Keeps a copy of each file in a directory as it was when it was last flushed."""

    def __init__(self, directory: Path, copies: Path) -> None:
        self._directory = directory
        self._copies = copies
        #: For each copy, the synchronous writes that it still lacks. A call is seen only before it
        #: runs, so their bytes are fetched when they are needed, or are about to be overwritten.
        self._owed: dict[Path, list[range]] = defaultdict(list)
        copies.mkdir()
        for file in self._all_files():
            self._remember(file)

    def before(self, call: FileCall) -> None:
        """Update the copies for a call that is about to be allowed. Pass every such call."""
        if call.flushes_everything or call.notification.name in ("fsync", "fdatasync", "msync"):
            for file in self._files_of(call):
                self._remember(file)
        elif call.action in ("write", "resize") and call.descriptor:
            with unless_gone():
                self._before_change(call, call.descriptor)
        with unless_gone():
            self._before_shrinking(call)

    def discard(self, call: FileCall) -> None:
        """Put the call's files back as they were last flushed, padded with zeros to their sizes."""
        for file in self._files_of(call):
            with unless_gone():
                if file.is_file():
                    self._discard(file)

    def _before_shrinking(self, call: FileCall) -> None:
        """Cut a copy down with its file, in case the writes that follow are not paused."""
        file = call.descriptor or call.places[-1]
        if call.notification.name in ("truncate", "ftruncate"):
            size_bytes = call.notification.arguments[1]
        elif call.flags & os.O_TRUNC or (call.action == "delete" and file.lstat().st_nlink == 1):
            size_bytes = 0
        else:
            return
        if call.action == "delete" and file.is_symlink():
            return
        if (copy := self._copy_of(file)).stat().st_size > size_bytes:
            os.truncate(copy, size_bytes)

    def _before_change(self, call: FileCall, file: Path) -> None:
        if not file.is_file():
            return
        copy, size_bytes = self._copy_of(file), file.stat().st_size
        # If the file is shorter than its copy, it has been truncated, or it is a new file with
        # a reused inode number. Either way, the rest of the copy must not come back.
        if copy.exists() and copy.stat().st_size > size_bytes:
            os.truncate(copy, size_bytes)
        if call.action != "write":
            return
        start, synchronous = write_target(call.notification, size_bytes)
        written = range(start, start + write_length_bytes(call.notification))
        if synchronous:
            self._owed[copy].append(written)
        else:
            owed = self._owed[copy]
            self._fetch(file, [r for r in owed if r.start < written.stop and start < r.stop])

    def _discard(self, file: Path) -> None:
        copy, size_bytes = self._copy_of(file), file.stat().st_size
        self._fetch(file, list(self._owed[copy]))
        with file.open("r+b") as live:
            live.truncate(0)
            with suppress(FileNotFoundError), copy.open("rb") as flushed:
                shutil.copyfileobj(flushed, live)
            live.truncate(size_bytes)

    def _fetch(self, file: Path, writes: list[range]) -> None:
        """Add the bytes of some synchronous writes to the file's copy."""
        if not writes:
            return
        copy = self._copy_of(file)
        copy.touch()
        with file.open("rb") as live, copy.open("r+b") as flushed:
            for written in writes:
                self._owed[copy].remove(written)
                live.seek(written.start)
                flushed.seek(written.start)
                while data := live.read(min(written.stop - live.tell(), MIB)):
                    flushed.write(data)

    def _files_of(self, call: FileCall) -> list[Path]:
        return self._all_files() if call.flushes_everything else [call.descriptor or call.places[0]]

    def _all_files(self) -> list[Path]:
        # A symbolic link may lead out of the directory, where nothing may be touched.
        walk = os.walk(self._directory)
        paths = (Path(parent, name) for parent, _, names in walk for name in names)
        return [path for path in paths if not os.path.islink(path)]

    def _remember(self, file: Path) -> None:
        with unless_gone():
            if file.is_file():
                copy = self._copy_of(file)
                shutil.copyfile(file, copy)
                # A synchronous write that another thread has yet to finish stays owed.
                size_bytes = copy.stat().st_size
                self._owed[copy] = [r for r in self._owed[copy] if r.stop > size_bytes]

    def _copy_of(self, file: Path) -> Path:
        return self._copies / str(file.stat().st_ino)
