"""Keeps in memory what a writer's calls have put in its files, for a mount where they cannot be read.

On a FUSE mount, a file must be left alone while the writer has it open (``fuse_limits`` says why). So its
bytes are taken from the writer's calls. A failed flush or close takes the unflushed bytes from the
mirror, and the real file is written again, whole, as soon as the writer has closed it. Until then the
writer could still read the lost bytes, as it can from the page cache after a real error.

Files are followed by their names, since their inode numbers may change.
"""

import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from durabench.engines.live.flushed_copies import unless_gone
from durabench.records.errors import UntestableError
from durabench.records.sizes import GIB, format_size
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.system.syscalls.arguments import O_UNNAMED, write_target
from durabench.system.syscalls.calls import FileCall
from durabench.system.syscalls.written import bytes_to_write

_MOST_FILE_BYTES = GIB
_FALLOCATE_KEEP_SIZE = 0x1


def unmirrored(what: str) -> UntestableError:
    return UntestableError(
        f"The writer {what}, which the live engine cannot follow on a FUSE mount.",
        "Test the saver in a local directory too.",
    )


@dataclass
class _MirroredFile:
    """One file that the writer has opened for writing. It may have several names."""

    #: It stands for the inode number, and is negative so that it can equal no real one.
    number: int
    #: They may be longer or shorter than the real file, since a call's result is never seen.
    written: bytearray = field(repr=False)
    flushed: bytearray = field(repr=False)
    is_open: bool = False
    #: It has lost bytes that the real file still holds.
    damaged: bool = False

    def contents(self, size_bytes: int) -> bytes:
        return bytes(self.written[:size_bytes]).ljust(size_bytes, b"\0")

    def shrink(self, size_bytes: int) -> None:
        del self.written[size_bytes:], self.flushed[size_bytes:]


class Mirror:
    """Follows one run, in which every write must be paused."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._files: dict[Path, _MirroredFile] = {}
        self._numbers = itertools.count(-1, -1)

    def before(self, call: FileCall) -> None:
        """Note a call that is about to be allowed. Pass every such call."""
        path, name = call.places[-1], call.notification.name
        with unless_gone():
            if call.action == "open" and not call.flags & O_UNNAMED:
                self._open(path.resolve(), call.flags)
            elif call.action == "write" and (file := self._files.get(path)):
                _write(file, call)
            elif call.action == "resize" and (file := self._files.get(path)):
                _resize(file, call)
            elif call.flushes_everything or name in ("fsync", "fdatasync"):
                for _, file in self._files_of(call):
                    file.flushed = file.written.copy()
            elif call.action == "rename":
                self._rename(call.places[0], path, call.exchanges)
            elif name in ("link", "linkat") and not os.path.lexists(path):
                self._files[path] = self._file_at(call.places[0])
            elif call.action == "delete":
                self._files.pop(path, None)

    def closes(self, call: FileCall) -> bool:
        """Note the end of a file's writing, if the call is its last close. Return whether it is damaged."""
        file = self._files.get(call.places[0])
        if call.action != "close" or not file or _writing_descriptors(call) > 1:
            return False
        file.is_open = False
        return file.damaged

    def discard(self, call: FileCall) -> None:
        """Put the call's files back as they were last flushed, padded with zeros to their sizes."""
        for _, file in self._files_of(call):
            file.damaged |= file.written != file.flushed
            file.written = file.flushed.copy()
        self.damage_closed_files()

    def damage_closed_files(self, writer_gone: bool = False) -> None:
        """Make the real files lose what their mirrors have lost, unless the writer has them open."""
        for path, file in self._files.items():
            file.is_open &= not writer_gone
            if file.damaged and not file.is_open:
                with unless_gone():
                    path.write_bytes(file.contents(path.stat().st_size))
                    file.damaged = False

    def read(self, path: Path) -> bytes:
        """Return a file's bytes, without opening it if the writer has it open."""
        file = self._files.get(path)
        return file.contents(path.stat().st_size) if file and file.is_open else path.read_bytes()

    def number_of(self, path: Path) -> int:
        """Return the ``inode`` that a ``copy`` gives the file."""
        file = self._files.get(path)
        return file.number if file else path.stat().st_ino

    def copy(self, earlier: DirectoryCopy | None) -> DirectoryCopy:
        """Return the directory as the writer would leave it if it were killed now."""
        files = {str(path.relative_to(self._directory)): f for path, f in self._inside()}
        unclosed = {name: file.contents for name, file in files.items() if file.is_open}
        copy = DirectoryCopy.of(self._directory, earlier, unclosed)
        numbered = {
            name: replace(copied, inode=files[name].number) if name in files else copied
            for name, copied in copy.files.items()
        }
        return replace(copy, files=numbered)

    def _inside(self) -> Iterator[tuple[Path, _MirroredFile]]:
        return (item for item in self._files.items() if item[0].is_relative_to(self._directory))

    def _files_of(self, call: FileCall) -> list[tuple[Path, _MirroredFile]]:
        return [
            item for item in self._inside() if call.flushes_everything or item[0] in call.places
        ]

    def _open(self, path: Path, flags: int) -> None:
        exists = path.exists()
        if (flags & os.O_EXCL and exists) or not (exists or flags & os.O_CREAT):
            return  # The call will fail.
        if exists and not path.is_file():
            return
        file = self._files[path] = self._file_at(
            path, emptied=bool(flags & os.O_TRUNC) or not exists
        )
        file.is_open |= bool(flags & (os.O_WRONLY | os.O_RDWR))

    def _file_at(self, path: Path, emptied: bool = False) -> _MirroredFile:
        """What a file held before the run counts as flushed."""
        if not (file := self._files.get(path)):
            data = b"" if emptied else path.read_bytes()
            file = _MirroredFile(next(self._numbers), bytearray(data), bytearray(data))
            self._files[path] = file
        if emptied:
            file.shrink(0)
        return file

    def _rename(self, source: Path, path: Path, exchanges: bool) -> None:
        # The call fails if there is nothing to move, or if a folder that holds names is in the way.
        if not os.path.lexists(source) or (not exchanges and path.is_dir() and os.listdir(path)):
            return
        if not source.is_relative_to(self._directory) and source.is_file():
            # No flush of it can have been seen.
            self._file_at(source).flushed.clear()
        moved, replaced = self._take(source), self._take(path)
        self._files |= {path / name: file for name, file in moved.items()}
        if exchanges:
            self._files |= {source / name: file for name, file in replaced.items()}

    def _take(self, place: Path) -> dict[Path, _MirroredFile]:
        """Remove the files at or under a path, and return them by their paths relative to it."""
        under = [path for path in self._files if path.is_relative_to(place)]
        return {path.relative_to(place): self._files.pop(path) for path in under}


def _write(file: _MirroredFile, call: FileCall) -> None:
    data = bytes_to_write(call.notification)
    if data is None:
        raise unmirrored("writes from a pipe")
    size_bytes = os.stat(call.notification.first_path()).st_size
    start, synchronous = write_target(call.notification, size_bytes)
    if start + len(data) > _MOST_FILE_BYTES:
        raise unmirrored(f"makes a file longer than {format_size(_MOST_FILE_BYTES)}")
    for held in (file.written, file.flushed) if synchronous else (file.written,):
        held.extend(bytes(max(start - len(held), 0)))
        held[start : start + len(data)] = data


def _resize(file: _MirroredFile, call: FileCall) -> None:
    """Follow a file that shrinks. One that grows needs nothing, since the real file gives the size."""
    size_or_mode = call.notification.arguments[1]
    if call.notification.name != "fallocate":
        file.shrink(size_or_mode)
    elif size_or_mode & ~_FALLOCATE_KEEP_SIZE:
        raise unmirrored("changes a file's bytes with fallocate")


def _writing_descriptors(call: FileCall) -> int:
    """Return how many descriptors the calling process has open for writing to the call's file."""
    folder, count = Path(f"/proc/{call.notification.thread_id}/fd"), 0
    with unless_gone():
        for link in folder.iterdir():
            with suppress(OSError):
                count += link.readlink() == call.places[0] and bool(
                    link.lstat().st_mode & stat.S_IWUSR
                )
    return count
