"""Learns what a mount can do, and refuses it or warns of it, before a checkpoint is written to it.

Mounts of object stores often lack rename or a flush. A save makes those calls last, so it would
learn of that only after it had uploaded everything. Here they are tried on tiny files first.

Only an error that says so counts as a missing call. Any other is raised, and is not remembered.
That includes EPERM, which sshfs gives for every failure on its server, even a full disk.
"""

import errno
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from durabench.checkpoint.files import NOT_OFFERED, flush_path
from durabench.checkpoint.io import filesystems, new_files, siblings
from durabench.checkpoint.io.directories import flush_names, make_directories

_REFUSALS = {*NOT_OFFERED, errno.EPERM, errno.EEXIST}
_ELSEWHERE = "Save to another filesystem, and copy the file from there"


@dataclass(frozen=True)
class Abilities:
    """What a save must know about a mount."""

    local: bool
    renames: bool
    #: Whether a file is to be flushed once more after its rename.
    flushes_again: bool


_LOCAL = Abilities(local=True, renames=True, flushes_again=False)


def check(directory: Path) -> Abilities:
    """Return what the directory's mount can do, or raise ``OSError`` if no save can work there."""
    if filesystems.is_local(directory):
        return _LOCAL
    # In a bucket, a directory vanishes with its last file, such as a sibling that was just cleared.
    make_directories(directory)
    return _examine(directory, directory.stat().st_dev)


def no_rename(directory: Path) -> OSError:
    """Return the error for a save that cannot do without rename."""
    return OSError(
        errno.ENOTSUP,
        f"The mount of {directory} cannot rename a file, which this save needs to survive a crash. "
        "Nothing was saved. Use durabench.Saver, which needs no rename, or another filesystem",
    )


def risk_of(mount: filesystems.MountEntry, directory: Path) -> str | None:
    """Return a warning if the mount is set up so that a save may not be what it seems."""
    if mount.kind in ("nfs", "nfs4") and not {"soft", "softerr"}.isdisjoint(mount.options):
        return (
            f"{directory} is on a soft NFS mount, which gives up on a slow server. A save can then "
            "fail, or be damaged with no error. Mount it with the option hard."
        )
    if mount.kind == "fuse.rclone" and _rclone_caches_writes(directory):
        return (
            f"{directory} is on an rclone mount that caches writes, so a save returns before its "
            "upload, and is lost if this machine is. Mount it with --vfs-cache-mode off."
        )
    return None


@lru_cache(maxsize=64)
def _examine(directory: Path, device: int) -> Abilities:
    """Try each call. The answer is remembered for as long as the directory is on that device."""
    if risk := risk_of(filesystems.mount_entry(device), directory):
        warnings.warn(risk, stacklevel=1)
    with _scratch(directory) as first, _scratch(directory) as second:
        with _needing("write and flush a file", directory):
            new_files.write(first)
            new_files.write(second)
        with _needing("rename a file over another", directory):
            renames = _renames(first, second)
        flushes_again = renames and _flushes_again(second)
        with _needing("flush a directory", directory):
            flush_names(directory)
        with _needing("delete a file", directory, "For Mountpoint, mount with --allow-delete"):
            second.unlink()
    make_directories(directory)
    return Abilities(local=False, renames=renames, flushes_again=flushes_again)


def _renames(source: Path, target: Path) -> bool:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in (*NOT_OFFERED, errno.EXDEV):
            raise
        return False
    return True


def _flushes_again(path: Path) -> bool:
    try:
        flush_path(path)
    except OSError as error:
        # EBADF is the answer of a mount that flushes only files that are open for writing.
        if error.errno not in (*NOT_OFFERED, errno.EBADF):
            raise
        return False
    return True


def _rclone_caches_writes(directory: Path) -> bool:
    """The mount's options do not say. But rclone can lengthen a file only if it is in the cache."""
    with _scratch(directory) as path, new_files.filling(new_files.create(path)) as file:
        file.write(new_files.FILLER)
        file.flush()
        try:
            os.ftruncate(file.fileno(), 2 * len(new_files.FILLER))
        except OSError as error:
            if error.errno != errno.EPERM:
                raise
            return False
        return True


@contextmanager
def _scratch(directory: Path) -> Iterator[Path]:
    path = siblings.unlocked_path(directory)
    try:
        yield path
    finally:
        siblings.remove(path)


@contextmanager
def _needing(action: str, directory: Path, remedy: str = _ELSEWHERE) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
        raise OSError(
            error.errno,
            f"The mount of {directory} cannot {action} ({error.strerror}), which a durable save "
            f"needs. Nothing was saved. {remedy}",
        ) from error
