"""Flushing files and directories to stable storage, which every durable save is built on."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

StrPath = str | os.PathLike[str]

#: The errors with which a filesystem says that it does not have a call.
NOT_OFFERED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}


def flush_file(descriptor: int) -> None:
    """Returns once the file is on stable storage.

    Never call it again after a failure: the kernel may have dropped the data, and then succeeds.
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
    """Returns once the directory's names are on stable storage."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        flush_file(descriptor)
    finally:
        os.close(descriptor)


def make_directories(directory: StrPath) -> None:
    """Like ``mkdir -p``, and each new directory is on stable storage when it returns."""
    directory = Path(directory).absolute()
    if directory.is_dir():
        return
    make_directories(directory.parent)
    try:
        directory.mkdir()
    except FileExistsError:
        if not directory.is_dir():
            raise
        # Another rank has just made it, and may not have flushed it yet.
        flush_directory(directory.parent)
        return
    try:
        flush_directory(directory.parent)
    except BaseException:
        # A later save would find it there, and take it to be durable.
        with suppress(OSError):
            directory.rmdir()
        raise


def absolute(path: StrPath) -> Path:
    """The path of a file to write, made safe from a later change of working directory."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"A durable save needs a path to rename to, not a {type(path).__name__}.")
    text = os.fsdecode(path)
    if os.path.basename(text) in ("", ".", ".."):
        raise IsADirectoryError(errno.EISDIR, "The path must end in a file's name", text)
    return Path(text).absolute()
