"""Ranges of bytes in a file. They hold nothing open, since a checkpoint can have thousands of files."""

import io
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray


class _Window(io.RawIOBase):
    """Presents a span as a file of its own."""

    def __init__(self, descriptor: int, span: "Span") -> None:
        self._descriptor, self._span, self._position = descriptor, span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._span.length}
        if origins[whence] + offset < 0:
            raise OSError("cannot seek before the start")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(self._span.length - self._position, 0)]
        count = os.preadv(self._descriptor, [room], self._span.start + self._position)
        self._position += count
        return count


@dataclass(frozen=True)
class Span:
    """A range of bytes in a file."""

    path: Path
    start: int
    length: int

    @classmethod
    def of(cls, path: Path) -> "Span":
        return cls(path, 0, path.stat().st_size)

    def part(self, offset: int, length: int) -> "Span":
        """Return a range within this one. Raise ``EOFError`` if it does not fit."""
        if min(offset, length) < 0 or offset + length > self.length:
            raise EOFError(f"it has {self.length} bytes, and needs at least {offset + length}")
        return Span(self.path, self.start + offset, length)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self.path.open("rb", buffering=0) as file:
            yield io.BufferedReader(_Window(file.fileno(), self))

    def mapped(self) -> NDArray[np.uint8]:
        """The map is private, since an engine takes a shared one for a way to write unseen."""
        if not self.length:
            return np.empty(0, np.uint8)
        before = self.start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb", buffering=0) as file:
            pages = mmap.mmap(
                file.fileno(),
                before + self.length,
                mmap.MAP_PRIVATE,
                mmap.PROT_READ,
                offset=self.start - before,
            )
        return np.frombuffer(pages, np.uint8, self.length, before)
