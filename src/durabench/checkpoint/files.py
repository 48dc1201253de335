"""Replacing a file so that a crash at any moment leaves the old one or the new one, whole."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from durabench.checkpoint import siblings
from durabench.phases import Phase, timed

StrPath = str | os.PathLike[str]

_NOT_OFFERED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}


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
            if error.errno not in _NOT_OFFERED:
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


@contextmanager
def replacing(path: StrPath, phases_s: dict[str, float] | None = None) -> Iterator[BinaryIO]:
    """A binary file whose contents are durably at ``path`` once the block has ended without an error.

    After an error, ``path`` is as it was, or, if the error followed the rename, new and whole.
    The seconds spent on the two flushes and the rename are added to ``phases_s``.
    """
    phases_s = {} if phases_s is None else phases_s
    final = Path(os.path.realpath(absolute(path)))
    with _naming(final):
        old = _replaceable(final)
        make_directories(final.parent)
        # First, because a leftover may hold the very space that this save needs.
        siblings.clear_abandoned(final.parent)
        with _sibling(final.parent, old) as (staged, lock):
            # A descriptor of its own, so that an error at close comes before the rename
            # while the lock lasts until after it.
            with _closing(os.fdopen(os.dup(lock), "wb")) as file:
                yield file
                file.flush()
                with timed(phases_s, Phase.FILE_FLUSH):
                    flush_file(file.fileno())
            with timed(phases_s, Phase.RENAME):
                os.replace(staged, final)
        # The new name belongs to the directory, so flushing the file cannot keep it.
        with timed(phases_s, Phase.DIRECTORY_FLUSH):
            _flush_new_name(final)


def _replaceable(final: Path) -> os.stat_result | None:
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
    """The group, the owner and the mode, as far as this user and this filesystem can set them."""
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
        if not isinstance(error, PermissionError) and error.errno not in _NOT_OFFERED:
            raise


@contextmanager
def _closing(file: BinaryIO) -> Iterator[BinaryIO]:
    """An error at close counts, but does not take the place of the error that came first."""
    try:
        yield file
    except BaseException:
        with suppress(OSError):
            file.close()
        raise
    file.close()


def _flush_new_name(final: Path) -> None:
    try:
        flush_directory(final.parent)
    except OSError as error:
        error.add_note("The new file is in place, but its directory could not be flushed.")
        raise


@contextmanager
def _naming(final: Path) -> Iterator[None]:
    """Calls on a descriptor fail without saying which file they were for."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(final)
        raise
