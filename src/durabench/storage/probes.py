"""Tries each file operation that a saver may rely on, and reads its effect back.

Each probe is given a file that holds ``CONTENTS``, alone in a folder. It raises ``OSError`` if the target
refuses its operation. If the operation succeeds and does not do its job, the probe returns what it found.
"""

import errno
import fcntl
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from durabench.checkpoint.files import flush_file
from durabench.system.processes.children import ChildError, call_forked

CONTENTS = b"probe"
#: The size of the direct write, which is a multiple of every alignment that direct I/O asks for.
_BLOCK_BYTES = 64 * 1024
_LOCK_WAIT_S = 20


def _unless_holds(path: Path, expected: bytes) -> str | None:
    try:
        held = path.read_bytes()
    except OSError as error:
        return f"the file cannot then be read ({error.strerror})"
    return None if held == expected else "a read straight afterwards gives other bytes"


def _unless_moved(old: Path, new: Path) -> str | None:
    return "the old name stays" if old.exists() else _unless_holds(new, CONTENTS)


def rename(existing: Path) -> str | None:
    return _unless_moved(existing, existing.rename(existing.with_name("new")))


def replace(existing: Path) -> str | None:
    taken = existing.with_name("taken")
    taken.write_bytes(b"old")
    return _unless_moved(existing, existing.replace(taken))


def rename_folder(existing: Path) -> str | None:
    folder = existing.with_name("folder")
    folder.mkdir()
    (folder / "file").write_bytes(CONTENTS)
    return _unless_moved(folder / "file", folder.rename(folder.with_name("new")) / "file")


def link(existing: Path) -> str | None:
    new = existing.with_name("new")
    os.link(existing, new)
    if os.path.samestat(existing.stat(), new.stat()):
        return _unless_holds(new, CONTENTS)
    return _unless_holds(new, CONTENTS) or "the two names then look like separate files"


def symlink(existing: Path) -> str | None:
    new = existing.with_name("new")
    new.symlink_to(existing.name)
    return _unless_holds(new, CONTENTS) if new.is_symlink() else "what it makes is no link"


def chmod(existing: Path) -> str | None:
    before = stat.S_IMODE(existing.stat().st_mode)
    existing.chmod(wanted := before ^ stat.S_IRGRP)
    after = stat.S_IMODE(existing.stat().st_mode)
    if after == before:
        return "changes nothing"
    return None if after == wanted else f"sets the mode {after:o} in place of {wanted:o}"


def fsync(existing: Path) -> str | None:
    with (new := existing.with_name("new")).open("wb", buffering=0) as file:
        file.write(CONTENTS)
        flush_file(file.fileno())
    return _unless_holds(new, CONTENTS)


def flush_directory(existing: Path) -> None:
    descriptor = os.open(existing.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        flush_file(descriptor)
    finally:
        os.close(descriptor)


def direct(existing: Path) -> None:
    if sys.platform != "linux":
        raise OSError(errno.ENOTSUP, "This system has no O_DIRECT")
    descriptor = os.open(existing.with_name("new"), os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600)
    try:
        with mmap.mmap(-1, _BLOCK_BYTES) as aligned:
            os.write(descriptor, aligned)
    finally:
        os.close(descriptor)


def overwrite(existing: Path) -> str | None:
    existing.write_bytes(b"new")
    return _unless_holds(existing, b"new")


def seek(existing: Path) -> str | None:
    """Go back in a new file, as a saver does that fills in a header last."""
    with (new := existing.with_name("new")).open("wb", buffering=0) as file:
        file.write(b"....body")
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        file.write(b"head")
    return _unless_holds(new, b"headbody")


def append(existing: Path) -> str | None:
    with open(os.open(existing, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
        file.write(b"more")
    return _unless_holds(existing, CONTENTS + b"more")


def grow(existing: Path) -> str | None:
    """Set a new file's size before anything is written to it."""
    with (new := existing.with_name("new")).open("wb", buffering=0) as file:
        os.ftruncate(file.fileno(), _BLOCK_BYTES)
    return _unless_holds(new, bytes(_BLOCK_BYTES))


def shrink(existing: Path) -> str | None:
    with existing.open("r+b", buffering=0) as file:
        os.ftruncate(file.fileno(), 1)
    return _unless_holds(existing, CONTENTS[:1])


def truncate_by_name(existing: Path) -> str | None:
    os.truncate(existing, 1)
    return _unless_holds(existing, CONTENTS[:1])


@contextmanager
def _opened_to_lock(existing: Path) -> Iterator[int]:
    descriptor = os.open(existing, os.O_RDWR)
    try:
        yield descriptor
    finally:
        # A mount that cannot change a file in place says so now, which has no bearing on the lock.
        with suppress(OSError):
            os.close(descriptor)


def excludes(lock: Callable[[int, int], object], existing: Path) -> str | None:
    """Take a lock, and have a second process try to take it too."""

    def takes_it() -> bool:
        with _opened_to_lock(existing) as other:
            try:
                lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return False
        return True

    with _opened_to_lock(existing) as held:
        lock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            taken = call_forked(takes_it, _LOCK_WAIT_S)
        except ChildError as error:
            return f"a second process that tried it {error}"
    return "a second process gets the lock too" if taken else None
