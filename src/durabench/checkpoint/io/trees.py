"""Flushes, exchanges and deletes a file or a whole folder that other code has written."""

import ctypes
import errno
import os
import shutil
import stat
from pathlib import Path

from durabench.checkpoint.files import NOT_OFFERED, errors_naming, flush_file
from durabench.checkpoint.io import attributes, filesystems
from durabench.checkpoint.io.directories import flush_names
from durabench.checkpoint.runtime.libc import LIBC

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def mode_of(path: Path) -> int:
    """Return the entry's ``st_mode``, or 0 if there is none.

    ``Path.exists`` and ``os.path.isdir`` would take an I/O error for a missing entry.
    """
    try:
        return os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def is_folder(path: Path) -> bool:
    """Return whether the entry is a folder itself, and not a link to one."""
    return stat.S_ISDIR(mode_of(path))


def names_in(folder: Path) -> list[str]:
    """Return the folder's names in order. A folder that does not exist has none."""
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def files_under(folder: Path) -> list[str]:
    """Return the relative path of all that is not a folder, at any depth."""
    found = []
    for name in sorted(os.listdir(folder)):
        if is_folder(folder / name):
            found += [f"{name}/{inner}" for inner in files_under(folder / name)]
        else:
            found.append(name)
    return found


def flush(path: Path, replaced: Path | None = None) -> None:
    """Flush the file, or the folder with all that is in it. Links are not followed.

    Each entry first gets the permissions and attributes of its counterpart in ``replaced``.
    """
    kind = stat.S_IFMT(os.lstat(path).st_mode)
    if kind not in (stat.S_IFREG, stat.S_IFDIR):
        return
    if replaced and stat.S_IFMT(mode_of(replaced)) != kind:
        replaced = None
    if kind == stat.S_IFDIR:
        for name in sorted(os.listdir(path)):
            flush(path / name, replaced and replaced / name)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with errors_naming(path):
            if replaced:
                attributes.inherit(descriptor, replaced)
            flush_file(descriptor)
    except OSError as error:
        # As for ``flush_names``, a network mount may have no flush for a folder.
        if kind != stat.S_IFDIR or error.errno not in NOT_OFFERED or filesystems.is_local(path):
            raise
    finally:
        os.close(descriptor)


def flush_ancestors(folder: Path) -> None:
    """Flush the folders above this one, as far as its filesystem goes.

    Frameworks make their output folders with ``os.makedirs``, which flushes nothing. A power cut
    could then take the whole folder, with every flushed file in it.
    """
    device = folder.stat().st_dev
    for ancestor in folder.parents:
        try:
            if ancestor.stat().st_dev != device:
                return
            flush_names(ancestor)
        except PermissionError:
            # This user did not just make a folder in one that they may not read.
            return


def renames_folders_at_once(directory: Path) -> bool:
    """Return ``False`` if the mount may rename a folder file by file, as that of a bucket does."""
    return filesystems.number_of(directory) not in filesystems.IN_ORDER


def exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. Return ``False``, with nothing changed, if the mount cannot."""
    if not hasattr(LIBC, "renameat2"):
        return False
    if LIBC.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0:
        return True
    if (number := ctypes.get_errno()) in (*NOT_OFFERED, errno.EXDEV):
        return False
    raise OSError(number, os.strerror(number), str(first), None, str(second))


def delete(path: Path) -> None:
    """Delete the file, link or folder, if it is there."""
    if is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
