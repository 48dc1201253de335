"""Writes files under their final names, for mounts that have no rename.

A killed writer's descriptor gets closed, and an object store then publishes half a file. So one of
two hidden files stands beside a file for as long as it may be incomplete:

- A new file has a *marker*, ``.NAME.unfinished``, which tells readers to pass it over.
- A file that replaces another is first written whole as a *spare*, ``.NAME.spare``. Only then is
  the old file deleted, and the spare copied to its name. Readers fall back to the spare.

The next writer settles what a crash or an error left. This needs a directory with one writer, and
files whose contents show whether they are whole. No file is ever opened twice for writing.
"""

import os
import re
import shutil
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TypeVar

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.io import mount_check, new_files
from durabench.checkpoint.io.directories import flush_names
from durabench.checkpoint.io.memory import CHUNK_BYTES
from durabench.checkpoint.io.replace import Confirm

_Read = TypeVar("_Read")
#: For each pattern of names, a function that raises unless such a file is whole.
Checks = Mapping[re.Pattern[str], Callable[[Path], object]]

_MARKER, _SPARE = "unfinished", "spare"
_HIDDEN = re.compile(rf"\.(?P<name>.+)\.(?P<role>{_MARKER}|{_SPARE})")
#: The errors that show a file to be missing or incomplete. An I/O error shows nothing.
_INCOMPLETE = (FileNotFoundError, DamagedCheckpointError, ValueError, RecursionError)
#: One read can return wrong bytes from a sound file, as on a network mount that is reconnecting.
_READS_TO_PROVE_INCOMPLETE = 2


@contextmanager
def creating(final: Path, phases_s: dict[str, float]) -> Iterator[BinaryIO]:
    """Write a file that has no writer to settle it later. Refuse to replace one, and warn otherwise."""
    if final.exists():
        error = mount_check.no_rename(final.parent)
        error.add_note("A save under a name that is not taken would work there too.")
        raise error
    _warn_of_half_files(final.parent)
    descriptor = new_files.create(final)
    try:
        with new_files.filling(descriptor, phases_s) as file:
            yield file
    except BaseException:
        with suppress(OSError):
            final.unlink()
        raise


@contextmanager
def rewriting(final: Path, phases_s: dict[str, float], confirm: Confirm) -> Iterator[BinaryIO]:
    """Write a file so that ``read_either`` finds the old one or the new one, whole.

    A failure is left for ``settle``, because by then the name may be another writer's.
    """
    replaces = final.exists()
    hidden = _hidden(final, _SPARE if replaces else _MARKER)
    confirm()
    if not replaces:
        new_files.write(hidden)
        flush_names(final.parent)
    with new_files.filling(new_files.create(hidden if replaces else final), phases_s) as file:
        yield file
    if replaces:
        _copy_spare(final, confirm)
    _remove(hidden, confirm)


def read_either(final: Path, read: Callable[[Path], _Read]) -> _Read:
    """Read the file, or its spare if that alone is whole. If neither is, raise the file's error."""
    try:
        return read(final)
    except (*_INCOMPLETE, PermissionError):
        # Mountpoint denies a read of a file that it is still writing.
        spare = _hidden(final, _SPARE)
        if os.path.exists(spare):
            with suppress(*_INCOMPLETE):
                return read(spare)
        raise


def finished(names: Collection[str]) -> list[str]:
    """Return the names from a directory's listing that have no marker."""
    present = set(names)
    return [name for name in names if f".{name}.{_MARKER}" not in present]


def settle(directory: Path, checks: Checks, confirm: Confirm) -> None:
    """Finish or undo each write that was cut short. A crash in here leaves it to be done again."""
    for hidden in filter(None, map(_HIDDEN.fullmatch, os.listdir(directory))):
        final = directory / hidden["name"]
        for check in (check for name, check in checks.items() if name.fullmatch(final.name)):
            if not _is_whole(final, check):
                if hidden["role"] == _MARKER:
                    _remove(final, confirm)
                elif _is_whole(directory / hidden[0], check):
                    _copy_spare(final, confirm)
            _remove(directory / hidden[0], confirm)


def _copy_spare(final: Path, confirm: Confirm) -> None:
    _remove(final, confirm)
    with (
        _hidden(final, _SPARE).open("rb") as spare,
        new_files.filling(new_files.create(final)) as file,
    ):
        shutil.copyfileobj(spare, file, CHUNK_BYTES)


def _remove(path: Path, confirm: Confirm) -> None:
    # Every removal relies on the step before it, which must therefore be durable first.
    flush_names(path.parent)
    confirm()
    path.unlink(missing_ok=True)


def _is_whole(path: Path, check: Callable[[Path], object]) -> bool:
    for _ in range(_READS_TO_PROVE_INCOMPLETE):
        with suppress(*_INCOMPLETE):
            check(path)
            return True
    return False


def _hidden(final: Path, role: str) -> Path:
    return final.with_name(f".{final.name}.{role}")


@lru_cache(maxsize=64)
def _warn_of_half_files(directory: Path) -> None:
    warnings.warn(
        f"The mount of {directory} cannot rename a file, so a crash during a save can leave half a "
        "file, which durabench.load reports as damaged. durabench.Saver is safe there.",
        stacklevel=1,
    )
