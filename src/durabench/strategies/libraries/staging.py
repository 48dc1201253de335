"""A private folder in ``TMPDIR`` for a library's temporary files.

A library that is killed leaves its temporary files behind. In such a folder, they can be found and
removed later.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "durabench-staging-"
_ATTEMPTS = 10


@contextmanager
def temporary_files_in(folder: Path) -> Iterator[None]:
    """Make ``tempfile`` use this folder for the block, as if ``TMPDIR`` named it."""
    before, tempfile.tempdir = tempfile.tempdir, str(folder)
    try:
        yield
    finally:
        tempfile.tempdir = before


@contextmanager
def private_folder() -> Iterator[Path]:
    """Yield a new folder, and remove it afterwards.

    The folder is locked while in use. The lock ends with its process, which is how ``sweep`` knows
    that a folder is abandoned.
    """
    for _ in range(_ATTEMPTS):
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        with _locked(folder) as ours:
            # Another process's sweep may have taken the new folder before this one could lock it.
            if ours:
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
                return
        shutil.rmtree(folder, ignore_errors=True)
    raise OSError("no folder can be locked in TMPDIR; set TMPDIR to a local filesystem")


def sweep() -> None:
    """Remove this user's folders whose process has gone."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with _locked(folder) as abandoned:
            if abandoned:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Try to lock the folder for the block, and yield whether that worked."""
    descriptor, held = None, False
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if os.fstat(descriptor).st_uid == os.geteuid():
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = folder.exists()
    try:
        yield held
    finally:
        if descriptor is not None:
            os.close(descriptor)
