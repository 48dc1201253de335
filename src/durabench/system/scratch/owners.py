"""The owner file, which shows that durabench made a folder and whether that run is still going.

The run holds a lock on the file. A lock alone is not enough, because some filesystems have no locks and
a shared one may keep each host's locks apart. So the file also names the process and its host. If there
is any doubt, the owner counts as alive and its folder is left alone.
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

from durabench.system.linux.kernel_files import text_or_empty
from durabench.system.linux.mount_table import mount_of

OWNER_FILE = "owner.json"
_FORMAT = "durabench-scratch-1"
_MAX_BYTES = 4096
#: Only one kernel at a time mounts these filesystems, so a lock that is free here is free everywhere.
_LOCAL_FILESYSTEMS = {
    "apfs",
    "btrfs",
    "ext2",
    "ext3",
    "ext4",
    "f2fs",
    "overlay",
    "tmpfs",
    "xfs",
    "zfs",
}
#: Where the state and the start time lie in ``/proc/PID/stat``, counted from after the name.
_STATE_FIELD, _START_TIME_FIELD = 0, 19
#: The descriptors of the owner files that this process holds open.
_held: set[int] = set()


def _drop_inherited_locks() -> None:
    """Close the owner files in a forked child, or one that outlived the run would keep them locked."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextmanager
def owned(folder: Path, hold_open: bool = True) -> Iterator[None]:
    """Write the owner file in a new ``folder``, and hold its lock until the block ends.

    Without ``hold_open`` there is no lock, and the filesystem can be unmounted meanwhile.
    """
    descriptor = os.open(folder / OWNER_FILE, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    _held.add(descriptor)
    try:
        # Lock before writing, or another run could read the file, find it unlocked, and clear it.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = hold_open
        except OSError:
            locked = False
        process = {"pid": os.getpid(), "started": _started(os.getpid()), "locked": locked}
        owner = {"format": _FORMAT, "folder": folder.name, **_host_identity(), **process}
        os.write(descriptor, json.dumps(owner).encode())
        # An object store's mount shows a file only once it has been closed. The lock stays.
        os.close(os.dup(descriptor))
        if not hold_open:
            _let_go(descriptor)
        yield
    finally:
        if hold_open:
            _let_go(descriptor)


def _let_go(descriptor: int) -> None:
    if descriptor in _held:
        _held.remove(descriptor)
        with suppress(OSError):
            os.close(descriptor)


def is_abandoned(folder: Path) -> bool:
    """Return whether durabench made ``folder``, in a run that has since ended."""
    try:
        if not stat.S_ISDIR(folder.lstat().st_mode):
            return False
        descriptor = os.open(folder / OWNER_FILE, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb") as file:
            owner = json.loads(file.read(_MAX_BYTES) or b"")
            if owner["format"] != _FORMAT or owner["folder"] != folder.name:
                return False
            return _has_ended(owner, _lock_is_free(descriptor), folder)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def _has_ended(owner: dict[str, Any], lock_is_free: bool | None, folder: Path) -> bool:
    """Return whether the process that an owner file names has certainly ended."""
    here = _host_identity()
    if all(owner[key] == here[key] for key in ("boot", "pid_namespace")) and _alive(owner):
        return False
    if owner["locked"] and lock_is_free is False:
        return False
    unlocked = bool(owner["locked"] and lock_is_free)
    if owner["boot"] == here["boot"]:
        # In another container the process id means nothing, and only the lock can tell.
        return unlocked or owner["pid_namespace"] == here["pid_namespace"]
    mount = mount_of(folder)
    if mount and mount.filesystem in _LOCAL_FILESYSTEMS:
        return unlocked
    # On shared storage, another boot id means either another host or a reboot of this one. Containers
    # on two hosts may share a host name, so the machine id must match as well.
    return bool(here["machine"]) and all(owner[key] == here[key] for key in ("host", "machine"))


def _lock_is_free(descriptor: int) -> bool | None:
    """Return whether nobody holds the file's lock, or ``None`` if the filesystem has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _alive(owner: dict[str, Any]) -> bool:
    return bool(_started(owner["pid"]) == owner["started"])


def _started(pid: int) -> str | None:
    """Return when a process started, or ``None`` if it has ended.

    The start time tells it apart from a later process with the same id.
    """
    # Prefer Linux's ticks since boot, because psutil's time changes when the clock is set.
    if fields := text_or_empty(f"/proc/{pid}/stat").rpartition(")")[2].split():
        return None if fields[_STATE_FIELD] == "Z" else fields[_START_TIME_FIELD]
    try:
        return str(psutil.Process(pid).create_time())
    except psutil.Error:
        return None


def _host_identity() -> dict[str, str]:
    """Identify the host, the boot and the namespace in which this process's id has a meaning."""
    host = socket.gethostname()
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return {
        "host": host,
        "machine": text_or_empty("/etc/machine-id"),
        "boot": text_or_empty("/proc/sys/kernel/random/boot_id")
        or f"{host} {psutil.boot_time():.0f}",
        "pid_namespace": namespace,
    }
