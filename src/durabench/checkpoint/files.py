"""Flushing files and directories to stable storage, which every durable save is built on."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeGuard

StrPath = str | os.PathLike[str]
PathOrFile = StrPath | IO[bytes]

#: The errors with which a filesystem says that it does not have a call.
NOT_OFFERED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}


def flush_file(descriptor: int) -> None:
    """Return once the file is on stable storage.

    Never retry after a failure. The kernel may have dropped the data, and a second flush would then
    report success.
    """
    # On macOS, fsync stops at the drive's cache.
    if full_flush := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_flush)
            return
        except OSError as error:
            if error.errno not in NOT_OFFERED:
                raise
    os.fsync(descriptor)


def flush_directory(directory: StrPath) -> None:
    """Return once the directory's entries are on stable storage."""
    flush_path(directory, os.O_DIRECTORY)


def flush_path(path: StrPath, flags: int = 0) -> None:
    """Flush a file through a new descriptor, which is open only for reading."""
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        flush_file(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def errors_naming(path: StrPath) -> Iterator[None]:
    """Add the path to an ``OSError`` that has none, as is the case for calls on a descriptor."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise


def is_path(file: object) -> TypeGuard[StrPath]:
    return isinstance(file, str | bytes | os.PathLike)


def given_file(f: PathOrFile | None, path: PathOrFile | None) -> PathOrFile:
    """Return the file of a call, which torch names ``f`` and the first release named ``path``."""
    if f is not None and path is None:
        return f
    if path is not None and f is None:
        return path
    raise TypeError("Give one path or file object, as either `f` or `path`.")


def absolute(path: StrPath) -> Path:
    """Check that the path names a file, and make it absolute in case the working directory changes."""
    if not is_path(path):
        raise TypeError(f"A durable save needs a path to rename to, not a {type(path).__name__}.")
    text = os.fsdecode(path)
    if os.path.basename(text) in ("", ".", ".."):
        raise IsADirectoryError(errno.EISDIR, "The path must end in a file's name", text)
    return Path(text).absolute()
