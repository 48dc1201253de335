"""Replaces a file so that a crash at any moment leaves either the old file or the new one, whole.

The new contents go into a temporary file in the same directory, called a sibling. The sibling is
flushed and renamed over the old file, and then the directory is flushed.

On a network mount the sibling is closed before the rename, and is flushed once more after it.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

from durabench.checkpoint.files import StrPath, absolute, errors_naming, flush_path
from durabench.checkpoint.io import attributes, mount_check, new_files, siblings
from durabench.checkpoint.io.directories import flush_names, make_directories
from durabench.phases import Phase, timed

#: A way to write a file durably. It is given the path, and a dict for the seconds of its phases.
Placing = Callable[[Path, dict[str, float]], AbstractContextManager[BinaryIO]]
#: Raises if the writer has lost its right to change the directory.
Confirm = Callable[[], None]


def _refuse(final: Path, phases_s: dict[str, float]) -> NoReturn:
    raise mount_check.no_rename(final.parent)


@contextmanager
def replacing(
    path: StrPath,
    phases_s: dict[str, float] | None = None,
    *,
    without_rename: Placing = _refuse,
    confirm: Confirm = lambda: None,
) -> Iterator[BinaryIO]:
    """Yield a binary file whose contents are durably at ``path`` once the block ends without an error.

    After an error, ``path`` holds the old file or, if the error came after the rename, the whole
    new one. The seconds spent on the flushes and the rename are added to ``phases_s``. ``confirm``
    is called just before the rename. If the mount has none, ``without_rename`` writes the file.
    """
    phases_s = {} if phases_s is None else phases_s
    final = Path(os.path.realpath(absolute(path)))
    with errors_naming(final):
        old = _replaceable(final)
        make_directories(final.parent)
        # Clear the siblings of killed saves first, because this save may need their space.
        siblings.clear_abandoned(final.parent)
        mount = mount_check.check(final.parent)
        if mount.renames:
            sibling = _locked_sibling if mount.local else _unlocked_sibling
            with sibling(final.parent, old.st_mode & 0o777 if old else 0o666) as (staged, opened):
                with new_files.filling(opened, phases_s) as file:
                    if old:
                        attributes.inherit(opened, final)
                    yield file
                confirm()
                with timed(phases_s, Phase.RENAME):
                    _rename(staged, final)
        else:
            with without_rename(final, phases_s) as file:
                yield file
        # The new name belongs to the directory, so flushing the file cannot keep it.
        with timed(phases_s, Phase.DIRECTORY_FLUSH):
            _flush_new_name(final, mount)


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
        error = OSError(errno.EINVAL, "Only a regular file can be replaced", str(final))
        error.add_note(
            "To write a pipe or a device, open it and give durabench.save the open file."
        )
        raise error
    return old


@contextmanager
def _locked_sibling(directory: Path, mode: int) -> Iterator[tuple[Path, int]]:
    """Yield a new sibling and a descriptor for the block to close. Remove it if the block fails."""
    staged, lock = siblings.create(directory, mode)
    try:
        # The block gets a second descriptor. It is closed before the rename, so an error at close
        # stops the save, while the first descriptor keeps the lock until after the rename.
        yield staged, os.dup(lock)
    except BaseException:
        siblings.remove(staged)
        with suppress(OSError):
            siblings.release(lock)
        raise
    siblings.release(lock)


@contextmanager
def _unlocked_sibling(directory: Path, mode: int) -> Iterator[tuple[Path, int]]:
    """Work like ``_locked_sibling``, but keep nothing open, since some mounts rename no open file."""
    staged = siblings.unlocked_path(directory)
    try:
        yield staged, new_files.create(staged, mode)
    except BaseException:
        siblings.remove(staged)
        raise


def _rename(staged: Path, final: Path) -> None:
    try:
        os.replace(staged, final)
    except OSError as error:
        error.add_note("The new file was written, but its rename into place failed.")
        raise


def _flush_new_name(final: Path, mount: mount_check.Abilities) -> None:
    try:
        if mount.flushes_again:
            # sshfs and GlusterFS drop the flush of a directory. They do pass this one on, and on a
            # server with a journal it commits the rename too.
            flush_path(final)
        flush_names(final.parent)
    except OSError as error:
        error.add_note("The new file is in place, but its directory could not be flushed.")
        raise
