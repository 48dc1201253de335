"""The folders that durabench writes in, and how they go away again."""

import errno
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.system.linux.mount_table import mount_table
from durabench.system.processes.children import uninterrupted
from durabench.system.scratch.leftovers import release_under
from durabench.system.scratch.owners import OWNER_FILE, is_abandoned, owned

_PREFIX = ".durabench-"
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """An empty, resolved directory under ``parent``, which is gone once the block ends."""
    cleanup = ExitStack()
    try:
        with uninterrupted():
            work = _make(parent, cleanup)
        yield work
    finally:
        with uninterrupted():
            cleanup.close()


def _make(parent: Path, cleanup: ExitStack) -> Path:
    try:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent.resolve()))
        # Undone in reverse. The mark goes last, so that a clean-up cut short is finished by the
        # next run, and closed, because NFS keeps an open file under another name.
        cleanup.callback(_undo, _remove_mark, folder, os.getpid())
        cleanup.enter_context(owned(folder))
        cleanup.callback(_undo, _empty, folder, os.getpid())
        (folder / "work").mkdir()
    except OSError as error:
        raise BadInputError(unwritable(parent, error)) from None
    return folder / "work"


def unwritable(directory: Path, error: OSError) -> str:
    """Why nothing can be written in ``directory``, and the way out."""
    cause, remedy = {
        errno.ENOENT: ("does not exist", "Create it"),
        errno.ENOTDIR: ("is not a directory", "Name the directory that holds it"),
        errno.EROFS: ("is on a read-only filesystem", "Mount it for writing"),
        errno.EACCES: ("is read-only for this user", "Change its permissions"),
        errno.ENOSPC: ("is full", "Free some space"),
        errno.EDQUOT: ("is full: the quota is used up", "Free some space"),
    }.get(error.errno or 0, (f"cannot be written in ({error.strerror})", "Mend that"))
    return f"{str(directory)!r} {cause}. {remedy}, or choose another directory."


def _undo(step: Callable[[Path], object], folder: Path, maker: int) -> None:
    """Never in a forked child, and never hiding the error that ended the run."""
    if os.getpid() == maker:
        with suppress(OSError):
            step(folder)


def _empty(folder: Path) -> list[str]:
    released = release_under(folder)
    for name in os.listdir(folder):
        if name != OWNER_FILE:
            remove_tree(folder / name)
    return released


def _remove_mark(folder: Path) -> None:
    if set(os.listdir(folder)) <= {OWNER_FILE}:
        (folder / OWNER_FILE).unlink(missing_ok=True)
    folder.rmdir()


def clear_leftovers(parent: Path) -> list[str]:
    """Removes what killed runs left in ``parent``, and returns a line on each thing."""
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
                _remove_mark(folder)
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
    """Removes ``path`` if it is there, whatever its permissions. Follows no link, enters no mount.

    What cannot be removed raises an ``OSError``, once all the rest is gone.
    """
    path = path.parent.resolve() / path.name
    mount_points = {mount.point for mount in mount_table()}
    errors: list[OSError] = []
    _remove(str(path), None, path, mount_points, errors)
    if errors:
        raise errors[0]


def _remove(
    name: str, parent: int | None, path: Path, mount_points: set[Path], errors: list[OSError]
) -> None:
    """Goes by descriptor, so that a folder swapped for a link meanwhile leads nowhere else."""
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
