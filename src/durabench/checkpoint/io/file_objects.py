"""Writes to, and reads from, a file object that the caller opened.

Such an object may be a socket, a compressor or a client of an object store. So it is used only from
the caller's thread, and through no more methods than ``torch.save`` and ``torch.load`` use.
"""

import errno
import io
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from durabench.checkpoint.files import flush_file
from durabench.checkpoint.io.directories import flush_names
from durabench.checkpoint.io.memory import CHUNK_BYTES
from durabench.phases import Phase, timed

#: These never keep the memory that they are given, so they need no copy of it.
_BUILT_IN_WRITERS = (io.BytesIO, io.FileIO, io.BufferedWriter, io.BufferedRandom)
_WRITE_ONLY = ("wb", "ab", "xb")


def name_of(file: object) -> str:
    """Return what to call the file object in a message."""
    name = getattr(file, "name", None)
    return name if name and isinstance(name, str) else f"<{type(file).__name__}>"


def check(file: object, method: str, mode: str) -> None:
    """Refuse anything but a binary file object that has this method."""
    if not callable(getattr(file, method, None)):
        raise TypeError(
            f"Give a path, or a file object with a {method} method, not a {type(file).__name__}."
        )
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"{name_of(file)} is open for text. Open it with the mode {mode!r}.")


def _would_block() -> BlockingIOError:
    return BlockingIOError(errno.EAGAIN, "The file object is not ready. Put it in blocking mode")


class ObjectWriter:
    """Writes a file object strictly in order, from where it stands, and never seeks or closes it."""

    direct = False
    in_order = True
    alignment_bytes = 1

    def __init__(self, file: Any) -> None:
        check(file, "write", "wb")
        self._file = file

    def write(self, data: bytes | memoryview, offset: int | None = None) -> int:
        """Write all of the data after what came before. ``offset`` is therefore not needed."""
        rest = memoryview(data).cast("B")
        size_bytes, keeps_nothing = len(rest), type(self._file) in _BUILT_IN_WRITERS
        while rest:
            count = self._file.write(rest if keeps_nothing else bytes(rest))
            if count is None and isinstance(self._file, io.RawIOBase):
                raise _would_block()
            # A simple object may return no count, and has then taken everything.
            if type(count) is not int:
                break
            if count <= 0:
                raise OSError(errno.EIO, "The file object took none of a write")
            rest = rest[count:]
        return size_bytes

    def flush(self) -> None:
        if flush := getattr(self._file, "flush", None):
            flush()

    def make_durable(self, phases_s: dict[str, float]) -> None:
        """Empty the object's buffer. If a file is behind it, flush that, and then its directory."""
        with timed(phases_s, Phase.FILE_FLUSH):
            self.flush()
            if (descriptor := self._stored_descriptor()) is None:
                return
            flush_file(descriptor)
        if path := self._path_to(descriptor):
            with timed(phases_s, Phase.DIRECTORY_FLUSH):
                flush_names(path.parent)

    def _stored_descriptor(self) -> int | None:
        """Return the object's descriptor, if it has one and that is a file or a drive."""
        # Asking a spooled file for a descriptor would move it from memory to a file with no name.
        if isinstance(self._file, tempfile.SpooledTemporaryFile):
            return None
        try:
            descriptor: int = self._file.fileno()
        except (AttributeError, NotImplementedError, io.UnsupportedOperation):
            return None
        mode = os.fstat(descriptor).st_mode
        return descriptor if stat.S_ISREG(mode) or stat.S_ISBLK(mode) else None

    def _path_to(self, descriptor: int) -> Path | None:
        """Return a path that leads to the open file now. Its name at opening may no longer do so."""
        for name in (f"/proc/self/fd/{descriptor}", getattr(self._file, "name", None)):
            if isinstance(name, str | bytes | os.PathLike):
                path = Path(os.path.realpath(os.fsdecode(name)))
                if os.path.exists(path) and os.path.samestat(path.stat(), os.fstat(descriptor)):
                    return path
        return None


class ObjectWindow(io.RawIOBase):
    """The rest of a seekable file object, from where it stands, as a file that starts at zero."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self._size_bytes = max(file.tell() - self._start, 0)
        self._position = 0
        #: The first error of the object itself, which says nothing about the checkpoint in it.
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size_bytes}
        if origins[whence] + offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        # A damaged length may be far larger than the file, and must not be allocated.
        left_bytes = max(self._size_bytes - self._position, 0)
        data = bytearray(left_bytes if size is None or size < 0 else min(size, left_bytes))
        return bytes(memoryview(data)[: self.readinto(data)])

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")[: max(self._size_bytes - self._position, 0)]
        done = 0
        try:
            if into:
                self._file.seek(self._start + self._position)
            while done < len(into) and (count := self._read_some(into[done:])):
                done += count
        except Exception as error:
            self.failure = self.failure or error
            raise
        self._position += done
        return done

    def _read_some(self, into: memoryview) -> int:
        if type(self._file) in (io.BytesIO, io.BufferedReader):
            return int(self._file.readinto(into))
        data = _read(self._file, len(into))
        into[: len(data)] = data
        return len(data)


class ObjectReader:
    """Reads a window by offsets, as a ``DiskFile`` reads a file."""

    in_order = True
    alignment_bytes = 1

    def __init__(self, window: ObjectWindow) -> None:
        self._window = window

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        yield

    def read(self, into: memoryview, offset: int, needed_bytes: int) -> bool:
        self._window.seek(offset)
        return self._window.readinto(into) >= needed_bytes


@contextmanager
def reading(file: Any) -> Iterator[Any]:
    """Yield the rest of a file object as a seekable file that starts at zero.

    That is the object itself if it is an ordinary open file at its start, and otherwise a window.
    """
    check(file, "read", "rb")
    if isinstance(file, io.IOBase) and (file.closed or getattr(file, "mode", "") in _WRITE_ONLY):
        raise ValueError(f"{name_of(file)} is not open for reading. Open it with the mode 'rb'.")
    if not _can_seek(file):
        file = _in_memory(file)
    elif _is_whole_file(file):
        # Reads go to the descriptor, which has not seen what is still in the object's buffer.
        file.flush()
        yield file
        return
    window = ObjectWindow(file)
    try:
        yield window
    except Exception:
        # Parsers take a failed read for a damaged file, and a caller might then delete a good one.
        if window.failure:
            raise window.failure from None
        raise


def _can_seek(file: Any) -> bool:
    try:
        # Some readers say that they can seek when what they read from cannot, so try it too.
        if hasattr(file, "seekable") and not file.seekable():
            return False
        file.seek(file.tell())
    except (AttributeError, NotImplementedError, io.UnsupportedOperation):
        return False
    except OSError as error:
        if error.errno != errno.ESPIPE:
            raise
        return False
    # A gzip reader passes both tests over a pipe, since it goes forward by reading.
    beneath = getattr(file, "fileobj", None)
    return beneath is None or beneath is file or _can_seek(beneath)


def _is_whole_file(file: Any) -> bool:
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    return (
        type(raw) is io.FileIO and file.tell() == 0 and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)
    )


def _in_memory(file: Any) -> io.BytesIO:
    """Read a stream to its end. A zip cannot be read in one pass, because its directory comes last."""
    whole = io.BytesIO()
    while data := _read(file, CHUNK_BYTES):
        whole.write(data)
    whole.seek(0)
    return whole


def _read(file: Any, size_bytes: int) -> bytes:
    data: bytes | None = file.read(size_bytes)
    if data is None:
        raise _would_block()
    return data
