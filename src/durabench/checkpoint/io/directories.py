"""Makes directories, and the names in them, durable as far as their mount allows."""

from contextlib import suppress
from pathlib import Path

from durabench.checkpoint.files import NOT_OFFERED, StrPath, flush_directory
from durabench.checkpoint.io import filesystems


def flush_names(directory: Path) -> None:
    """Flush the directory, unless it is on a network mount that has no such call.

    Such a mount has sent each change of a name to its server before the call returned.
    """
    try:
        flush_directory(directory)
    except OSError as error:
        if error.errno not in NOT_OFFERED or filesystems.is_local(directory):
            raise


def make_directories(directory: StrPath) -> None:
    """Work like ``mkdir -p``, and return once each new directory is on stable storage."""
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
        flush_names(directory.parent)
        return
    try:
        flush_names(directory.parent)
    except BaseException:
        # Remove it, or a later save would find the directory and assume that it is durable.
        with suppress(OSError):
            directory.rmdir()
        raise
