"""The file that marks a folder as ours, and tells whether the run that made it is still going.

A lock alone will not do: some filesystems have none, and a shared one may keep its locks to each
host. So the file also names the process. In any doubt the owner counts as alive.
"""

import fcntl
import json
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from durabench.system.linux.mount_table import mount_of

OWNER_FILE = "owner.json"
_FORMAT = "durabench-scratch-1"
_MAX_BYTES = 4096
#: Mounted by one kernel at a time, so that a free lock is free for everyone.
_LOCAL = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_held: set[int] = set()


def _drop_inherited_locks() -> None:
    """A child that outlives the run must not make its folder look alive."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextmanager
def owned(folder: Path) -> Iterator[None]:
    """Marks the new ``folder`` as ours, and in use until the block ends."""
    descriptor = os.open(folder / OWNER_FILE, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    _held.add(descriptor)
    try:
        # Locked while it is still empty, so that nobody can read a mark whose lock is free.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except OSError:
            locked = False
        process = {"pid": os.getpid(), "started": _started(os.getpid()), "locked": locked}
        mark = {"format": _FORMAT, "folder": folder.name, **_whereabouts(), **process}
        os.write(descriptor, json.dumps(mark).encode())
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            with suppress(OSError):
                os.close(descriptor)


def is_abandoned(folder: Path) -> bool:
    """Whether we made ``folder``, and the run that did has ended."""
    try:
        if not stat.S_ISDIR(folder.lstat().st_mode):
            return False
        descriptor = os.open(folder / OWNER_FILE, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb") as file:
            mark = json.loads(file.read(_MAX_BYTES) or b"")
            if mark["format"] != _FORMAT or mark["folder"] != folder.name:
                return False
            return _has_ended(mark, _lock_is_free(descriptor), folder)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def _has_ended(mark: dict[str, Any], lock_is_free: bool | None, folder: Path) -> bool:
    here = _whereabouts()
    if all(mark[key] == here[key] for key in ("boot", "pid_namespace")) and _alive(mark):
        return False
    if mark["locked"] and lock_is_free is False:
        return False
    unlocked = bool(mark["locked"] and lock_is_free)
    if mark["boot"] == here["boot"]:
        # In another container the process id means nothing, and only the lock can tell.
        return unlocked or mark["pid_namespace"] == here["pid_namespace"]
    mount = mount_of(folder)
    if mount and mount.filesystem in _LOCAL:
        return unlocked
    # Containers on two hosts may share a name, so a name alone does not show a reboot.
    return bool(here["machine"]) and all(mark[key] == here[key] for key in ("host", "machine"))


def _lock_is_free(descriptor: int) -> bool | None:
    """``None`` where the filesystem has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _alive(mark: dict[str, Any]) -> bool:
    return bool(_started(mark["pid"]) == mark["started"])


def _started(pid: int) -> str | None:
    """Tells a process from a later one with the same id. ``None`` once it has ended."""
    # Ticks since boot, where there are any: psutil's time moves when the clock is set.
    if fields := _text(f"/proc/{pid}/stat").rpartition(")")[2].split():
        return None if fields[0] == "Z" else fields[19]
    try:
        return str(psutil.Process(pid).create_time())
    except psutil.Error:
        return None


def _whereabouts() -> dict[str, str]:
    host = socket.gethostname()
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return {
        "host": host,
        "machine": _text("/etc/machine-id"),
        "boot": _text("/proc/sys/kernel/random/boot_id") or f"{host} {psutil.boot_time():.0f}",
        "pid_namespace": namespace,
    }


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
