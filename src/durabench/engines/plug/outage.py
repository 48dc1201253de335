"""Tells whether the power really went between ``plug write`` and ``plug check``.

A checkpoint that comes back with the power left on, or after a clean shutdown, proves nothing about a
drive. So an outage counts only if the writer saw its storage fail, or if the writer never saw its own
end and its machine has booted since.
"""

import errno
import hashlib
import os
import socket
import tempfile
from pathlib import Path

import psutil

from durabench.engines.plug.log import Ending, Log, Origin
from durabench.records.schema import Target
from durabench.records.targets import on_local_disk
from durabench.system.processes.children import ChildError, call_forked

_PROBE_WAIT_S = 20
#: Storage that answers with one of these is full or strict, and still there.
_STILL_WORKING = {
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EACCES,
    errno.EPERM,
    errno.EINVAL,
    errno.ENOTSUP,
}


def origin_of(folder: Path, target: Target) -> Origin:
    return Origin(
        boot_id=_boot_id(),
        host=_host(),
        filesystem=target.filesystem,
        folder_inode=folder.stat().st_ino,
    )


def stop_mark(folder: Path) -> Path:
    """Return the file that a stopped writer leaves, since a shutdown may also cut off its log."""
    return folder.with_suffix(".stopped")


def storage_is_down(folder: Path) -> bool:
    """Whether the storage has stopped taking writes. The probe is a child, as a dead mount may hang."""

    def probe() -> bool:
        try:
            folder.stat()
            with tempfile.NamedTemporaryFile(dir=folder.parent, buffering=0) as file:
                file.write(b".")
                os.fsync(file.fileno())
        except OSError as error:
            return error.errno not in _STILL_WORKING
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
    if origin and folder.exists() and not _same_storage(origin, folder, target):
        return "These files are not on the storage that plug write saved to, so it was not tested."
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
    same_folder = origin.folder_inode == folder.stat().st_ino or not on_local_disk(target)
    return origin.filesystem == target.filesystem and same_folder


def _booted_since(log: Log, folder: Path) -> bool:
    if log.heading and log.heading.origin:
        return log.heading.origin.boot_id != _boot_id()
    # An older log has no boot id. No copy keeps a file's time of change, so that tells instead.
    files = [folder, *folder.rglob("*")] if folder.exists() else []
    return all(path.lstat().st_ctime < psutil.boot_time() for path in files)


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _host() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()
