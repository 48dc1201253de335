"""Tells whether the power really went between ``plug write`` and ``plug check``.

A checkpoint that comes back with the power left on, or after a clean shutdown, proves nothing about a
drive. So an outage counts only if the writer saw its storage fail, or if the writer never saw its own
end and its machine has booted since.
"""

import errno
import hashlib
import os
import socket
from pathlib import Path

import psutil

from durabench.engines.plug.log import Ending, Log, Origin
from durabench.records.schema import Target
from durabench.records.targets import on_local_disk
from durabench.system.processes.children import ChildError, call_forked

_PROBE_WAIT_S = 20
#: The errors of storage that has gone. Any other means that it is full, strict or read-only, but there.
_GONE = {
    *(errno.EIO, errno.ENODEV, errno.ENXIO, errno.ESHUTDOWN),
    *(errno.ENOTCONN, errno.ECONNABORTED, errno.ESTALE, errno.EHOSTDOWN, errno.ETIMEDOUT),
}
_PROBE_NAME = ".durabench-probe"


def origin_of(folder: Path, target: Target) -> Origin:
    return Origin(
        boot_id=_boot_id(),
        host=_host(),
        filesystem=target.filesystem,
        directory_inode=folder.parent.stat().st_ino,
        folder_inode=folder.stat().st_ino,
    )


def stop_mark(folder: Path) -> Path:
    """Return the file that a stopped writer leaves, since a shutdown may also cut off its log."""
    return folder.with_suffix(".stopped")


def storage_is_down(directory: int) -> bool:
    """Whether the storage under a directory, opened before the first save, has stopped working.

    The descriptor still leads there after a rename or a lazy unmount, neither of which loses anything.
    The probe runs in a child, because a dead mount may hang.
    """

    def probe() -> bool:
        try:
            os.fsync(directory)
        except OSError as error:
            # ext4 answers so once errors have stopped its journal, and not when it is merely read-only.
            if error.errno in {*_GONE, errno.EROFS}:
                return True
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_SYNC
            os.write(os.open(_PROBE_NAME, flags, 0o600, dir_fd=directory), b".")
            os.unlink(_PROBE_NAME, dir_fd=directory)
        except OSError as error:
            return error.errno in _GONE
        return False

    try:
        return call_forked(probe, _PROBE_WAIT_S)
    except ChildError:
        return True


def is_rehearsal(log: Log, folder: Path) -> bool:
    """Whether the writer made all of its saves, and its machine has been up ever since."""
    return log.ending is Ending.FINISHED and not _booted_since(log, folder)


def why_no_outage(log: Log, folder: Path, target: Target) -> str:
    """Say why the folder is not known to have been through a power cut, or return nothing if it is."""
    origin = log.heading.origin if log.heading else None
    if origin and not _same_storage(origin, folder, target):
        return "These files are not on the storage that plug write saved to, so it was not tested."
    if log.ending is Ending.STORAGE_DOWN and target.filesystem.startswith("fuse"):
        return (
            "The FUSE mount stopped answering, which may mean only that its program died. Cut the "
            "power of this machine too."
        )
    if log.ending is Ending.STORAGE_DOWN:
        return ""
    if not _booted_since(log, folder):
        return "The power was not cut: the machine has not restarted, and the storage never failed."
    if log.ending or stop_mark(folder).exists():
        return (
            "The writer had ended before the machine went down, as at a shutdown, which flushes "
            "everything. Cut the power while it is still saving."
        )
    if origin and origin.host != _host() and not on_local_disk(target):
        return "Another host wrote these files, and may still be up. Check on that host."
    return ""


def _same_storage(origin: Origin, folder: Path, target: Target) -> bool:
    # Network and FUSE mounts may number their inodes anew each time that they are mounted.
    same_inodes = origin.directory_inode == folder.parent.stat().st_ino and (
        not folder.exists() or origin.folder_inode == folder.stat().st_ino
    )
    return origin.filesystem == target.filesystem and (same_inodes or not on_local_disk(target))


def _booted_since(log: Log, folder: Path) -> bool:
    if log.heading and log.heading.origin:
        return log.heading.origin.boot_id != _boot_id()
    # An older log has no boot id, so the files must be older than this boot. It goes by ctime, which
    # copying cannot preserve.
    files = [folder, *folder.rglob("*")] if folder.exists() else []
    return all(path.lstat().st_ctime < psutil.boot_time() for path in files)


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _host() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()
