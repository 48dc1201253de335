"""Writes a new file in the one way that every mount takes: once, in order, flushed and then closed.

Object stores finish the upload at the flush or at the close, so an error from either fails the write.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from durabench.checkpoint.files import flush_file
from durabench.phases import Phase, timed

#: What a file holds whose name is all that matters. Some mounts upload an empty file only later.
FILLER = b"\n"


def create(path: Path, mode: int = 0o666) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


@contextmanager
def filling(descriptor: int, phases_s: dict[str, float] | None = None) -> Iterator[BinaryIO]:
    """Yield the descriptor as a file. Flush it if the block ends well, and close it in any case."""
    with _closing(os.fdopen(descriptor, "wb")) as file:
        yield file
        file.flush()
        with timed({} if phases_s is None else phases_s, Phase.FILE_FLUSH):
            flush_file(file.fileno())


def write(path: Path, data: bytes = FILLER) -> None:
    with filling(create(path)) as file:
        file.write(data)


@contextmanager
def _closing(file: BinaryIO) -> Iterator[BinaryIO]:
    """Close the file. Raise an error from closing it only if the block itself raised none."""
    try:
        yield file
    except BaseException:
        with suppress(OSError):
            file.close()
        raise
    file.close()
