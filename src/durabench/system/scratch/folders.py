"""Makes the scratch folders in which durabench writes, and removes them again.

A scratch folder is named ``.durabench-*``, and holds an owner file and a ``work`` directory. It is
removed on success, on an error, on Ctrl-C and on SIGTERM. After a SIGKILL, ``clear_leftovers`` removes it
in a later run, once the owner file shows that its run has ended.
"""

import errno
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.system.linux.fuse_limits import is_deleted_name
from durabench.system.linux.mount_table import mount_table
from durabench.system.processes.children import uninterrupted
from durabench.system.scratch.leftovers import release_under
from durabench.system.scratch.owners import OWNER_FILE, is_abandoned, owned

_PREFIX = ".durabench-"
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
#: A mount learns of a file's last close a moment late, and keeps a deleted file until then.
_REMOVAL_PAUSES_S = (0, 0.01, 0.1, 1)


@contextmanager
def scratch_folder(parent: Path, hold_open: bool = True) -> Iterator[Path]:
    """Yield the resolved path of a new, empty directory under ``parent``, and remove it afterwards."""
    cleanup = ExitStack()
    try:
        with uninterrupted():
            work = _make(parent, cleanup, hold_open)
        yield work
    finally:
        with uninterrupted():
            cleanup.close()


def _make(parent: Path, cleanup: ExitStack, hold_open: bool) -> Path:
    try:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent.resolve()))
        # These are undone in reverse order. The owner file is removed last, so that the next run can
        # finish an interrupted clean-up. It is closed before that, because NFS keeps a deleted file
        # that is still open under another name.
        cleanup.callback(_undo, _remove_owner_file_and_folder, folder, os.getpid())
        cleanup.enter_context(owned(folder, hold_open))
        cleanup.callback(_undo, _empty, folder, os.getpid())
        (folder / "work").mkdir()
    except OSError as error:
        raise BadInputError(unwritable(parent, error)) from None
    return folder / "work"


def unwritable(directory: Path, error: OSError) -> str:
    """Return a message that says why nothing can be written in ``directory``, and what to do."""
    cause, remedy = {
        errno.ENOENT: ("does not exist", "Create it"),
        errno.ENOTDIR: ("is not a directory", "Name the directory that holds it"),
        errno.EROFS: ("is on a read-only filesystem", "Mount it for writing"),
        errno.EACCES: ("is read-only for this user", "Change its permissions"),
        errno.ENOSPC: ("is full", "Free some space"),
        errno.EDQUOT: ("is full: the quota is used up", "Free some space"),
    }.get(error.errno or 0, (f"cannot be written in ({error.strerror})", "Mend that"))
    return f"{str(directory)!r} {cause}. {remedy}, or choose another directory."


def _undo(action: Callable[[Path], object], folder: Path, maker: int) -> None:
    """Run a clean-up action, but only in the process that made the folder and not in a fork of it.

    Its own failure is ignored, so that it cannot hide the error that ended the run.
    """
    if os.getpid() == maker:
        with suppress(OSError):
            action(folder)


def _empty(folder: Path) -> list[str]:
    """Remove all but the owner file, and describe the mounts and devices that were released."""
    released = release_under(folder)
    for name in os.listdir(folder):
        if name != OWNER_FILE:
            remove_tree(folder / name)
    return released


def _remove_owner_file_and_folder(folder: Path) -> None:
    if set(os.listdir(folder)) <= {OWNER_FILE}:
        remove_tree(folder)
    else:
        folder.rmdir()


def clear_leftovers(parent: Path) -> list[str]:
    """Remove what killed runs left in ``parent``, and return a line about each thing removed."""
    try:
        parent = parent.resolve()
        names = sorted(name for name in os.listdir(parent) if name.startswith(_PREFIX))
    except OSError:
        return []
    lines = []
    for folder in (parent / name for name in names):
        if not is_abandoned(folder):
            continue
        try:
            with uninterrupted():
                lines += [
                    f"Released the {thing}, left by a killed run." for thing in _empty(folder)
                ]
                _remove_owner_file_and_folder(folder)
            lines.append(f"Removed {folder}, left by a killed run.")
        except FileNotFoundError:
            continue  # Another run got there first.
        except OSError as error:
            lines.append(
                f"Could not remove {folder}, left by a killed run: {error.strerror}. "
                "Run durabench doctor on its directory as root."
            )
    return lines


def remove_tree(path: Path) -> None:
    """Remove ``path`` if it exists, whatever its permissions, never entering a symlink or a mount.

    If something cannot be removed, all the rest is removed first, and then ``OSError`` is raised.
    """
    path = path.parent.resolve() / path.name
    mount_points = {mount.point for mount in mount_table()}
    for pause_s in _REMOVAL_PAUSES_S:
        if pause_s:
            time.sleep(pause_s)
        errors: list[OSError] = []
        _remove(str(path), None, path, mount_points, errors)
        if not errors or not all(map(_may_pass, errors)):
            break
    if errors:
        raise errors[0]


def _may_pass(error: OSError) -> bool:
    return error.errno == errno.ENOTEMPTY or is_deleted_name(str(error.filename))


def _remove(
    name: str, parent: int | None, path: Path, mount_points: set[Path], errors: list[OSError]
) -> None:
    """Remove ``name`` from the open directory ``parent``, and collect any failures in ``errors``.

    It works through descriptors, so swapping a folder for a symlink meanwhile cannot redirect it.
    """
    try:
        if path in mount_points:
            raise OSError(errno.EBUSY, "Something is mounted on it", str(path))
        mode = os.lstat(name, dir_fd=parent).st_mode
        if not stat.S_ISDIR(mode):
            os.unlink(name, dir_fd=parent)
            return
        if mode & stat.S_IRWXU != stat.S_IRWXU:
            with suppress(OSError, NotImplementedError, ValueError):
                os.chmod(name, stat.S_IRWXU, dir_fd=parent, follow_symlinks=False)
        descriptor = os.open(name, _OPEN_FOLDER, dir_fd=parent)
        try:
            for entry in os.listdir(descriptor):
                _remove(entry, descriptor, path / entry, mount_points, errors)
        finally:
            os.close(descriptor)
        os.rmdir(name, dir_fd=parent)
    except FileNotFoundError:
        pass
    except OSError as error:
        errors.append(error)
