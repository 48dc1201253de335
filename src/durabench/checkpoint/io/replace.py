"""Replaces a file so that a crash at any moment leaves either the old file or the new one, whole.

The new contents go into a temporary file in the same directory, called a sibling. The sibling is
flushed and renamed over the old file, and then the directory is flushed.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from durabench.checkpoint.files import (
    NOT_OFFERED,
    StrPath,
    absolute,
    errors_naming,
    flush_directory,
    flush_file,
    make_directories,
)
from durabench.checkpoint.io import mount_check, siblings
from durabench.phases import Phase, timed


@contextmanager
def replacing(path: StrPath, phases_s: dict[str, float] | None = None) -> Iterator[BinaryIO]:
    """Yield a binary file whose contents are durably at ``path`` once the block ends without an error.

    After an error, ``path`` holds the old file or, if the error came after the rename, the whole
    new one. The seconds spent on the two flushes and the rename are added to ``phases_s``.
    """
    phases_s = {} if phases_s is None else phases_s
    final = Path(os.path.realpath(absolute(path)))
    with errors_naming(final):
        old = _replaceable(final)
        make_directories(final.parent)
        # Clear the siblings of killed saves first, because this save may need their space.
        siblings.clear_abandoned(final.parent)
        mount_check.check(final.parent)
        with _sibling(final.parent, old) as (staged, lock):
            # Write through a second descriptor. It is closed before the rename, so an error at close
            # stops the save, while the first descriptor keeps the lock until after the rename.
            with _closing(os.fdopen(os.dup(lock), "wb")) as file:
                yield file
                file.flush()
                with timed(phases_s, Phase.FILE_FLUSH):
                    flush_file(file.fileno())
            with timed(phases_s, Phase.RENAME):
                _rename(staged, final)
        # The new name belongs to the directory, so flushing the file cannot keep it.
        with timed(phases_s, Phase.DIRECTORY_FLUSH):
            _flush_new_name(final)


def _replaceable(final: Path) -> os.stat_result | None:
    """Return the old file's status, or ``None`` if there is none. Refuse anything but a regular file."""
    try:
        old = final.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(old.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(final))
    if not stat.S_ISREG(old.st_mode):
        # The rename would put a plain file in the place of, say, /dev/null.
        raise OSError(errno.EINVAL, "Only a regular file can be replaced", str(final))
    return old


@contextmanager
def _sibling(directory: Path, old: os.stat_result | None) -> Iterator[tuple[Path, int]]:
    """Yield a new sibling and the descriptor that locks it. Remove the sibling if the block fails."""
    staged, lock = siblings.create(directory, old.st_mode & 0o777 if old else 0o666)
    try:
        if old:
            _inherit(lock, old)
        yield staged, lock
    except BaseException:
        siblings.remove(staged)
        with suppress(OSError):
            siblings.release(lock)
        raise
    siblings.release(lock)


def _inherit(descriptor: int, old: os.stat_result) -> None:
    """Give the new file the old one's group, owner and mode, as far as that is permitted."""
    new = os.fstat(descriptor)
    if new.st_gid != old.st_gid:
        with _if_permitted():
            os.fchown(descriptor, -1, old.st_gid)
    if new.st_uid != old.st_uid:
        with _if_permitted():
            os.fchown(descriptor, old.st_uid, -1)
    if new.st_mode != old.st_mode:
        with _if_permitted():
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


@contextmanager
def _if_permitted() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not isinstance(error, PermissionError) and error.errno not in NOT_OFFERED:
            raise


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


def _rename(staged: Path, final: Path) -> None:
    try:
        os.replace(staged, final)
    except OSError as error:
        error.add_note("The new file was written, but its rename into place failed.")
        raise


def _flush_new_name(final: Path) -> None:
    try:
        flush_directory(final.parent)
    except OSError as error:
        error.add_note("The new file is in place, but its directory could not be flushed.")
        raise
