"""Releases the mounts and loop devices that a run left under its scratch folder."""

import fcntl
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from durabench.system.linux.loops import backing_file
from durabench.system.linux.mount_table import Mount, mount_table
from durabench.system.linux.mounts import DETACH, FORCE, try_unmount

_LOOP_CLR_FD = 0x4C01
#: Inside the kernel, a device number has the minor number in this many low bits.
_MINOR_BITS = 20
_UNMOUNT_WAIT_S = 30


def release_under(folder: Path) -> list[str]:
    """Release every mount and loop device under ``folder``, and return a description of each.

    ``folder`` must be a resolved path to a folder that durabench made.
    """
    if sys.platform != "linux":
        return []
    table = mount_table()
    mounts = _under(folder, table)
    elsewhere = {mount.device_number for mount in table if mount not in mounts}
    with ExitStack() as held:
        # Loop devices come first. Once the mount that holds a device's file is gone, the kernel no
        # longer reports that file's full path.
        loops = [
            device for device in _loops_under(folder) if _detach_when_unused(device, folder, held)
        ]
        # FUSE connections are aborted next, or unmounting an image stored on a dead one would hang.
        # One that is also mounted outside the folder belongs to someone else, and is not aborted.
        for mount in mounts:
            if mount.is_fuse and mount.device_number not in elsewhere:
                _abort(mount)
        left = _unmount_all(folder) if mounts else []
    gone = [f"mount {mount.point}" for mount in mounts if mount not in left]
    return [*gone, *(f"loop device {device}" for device in loops)]


def _under(folder: Path, table: list[Mount]) -> list[Mount]:
    return [mount for mount in table if mount.point.is_relative_to(folder)]


def _unmount_all(folder: Path) -> list[Mount]:
    """Unmount everything under ``folder``, and return the mounts that remain.

    One mount can hide another, so this repeats for as long as it makes progress.
    """
    mounts = _under(folder, mount_table())
    while True:
        for mount in sorted(mounts, key=lambda mount: -len(mount.point.parts)):
            _unmount(mount)
        left = _under(folder, mount_table())
        if not left or len(left) >= len(mounts):
            return left
        mounts = left


def _abort(mount: Mount) -> None:
    """Make every request to a FUSE mount fail at once, so that nothing waits for its server."""
    major, minor = map(int, mount.device_number.split(":"))
    try:
        Path(f"/sys/fs/fuse/connections/{major << _MINOR_BITS | minor}/abort").write_text("1")
    except OSError:
        # The control filesystem is not mounted. A forced unmount aborts too, even if it then fails.
        try_unmount(mount.point, FORCE)


def _unmount(mount: Mount) -> None:
    """Detach a mount. Without root, only ``fusermount`` can do that, and only for FUSE."""
    if try_unmount(mount.point, DETACH):
        return
    if mount.is_fuse and (tool := shutil.which("fusermount3") or shutil.which("fusermount")):
        with suppress(subprocess.TimeoutExpired):
            command = [tool, "-uz", str(mount.point)]
            subprocess.run(command, capture_output=True, timeout=_UNMOUNT_WAIT_S, check=False)


def _loops_under(folder: Path) -> list[Path]:
    devices = (Path("/dev", entry.name) for entry in Path("/sys/block").glob("loop*"))
    return [device for device in devices if _is_backed_under(device, folder)]


def _is_backed_under(device: Path, folder: Path) -> bool:
    try:
        return backing_file(device).is_relative_to(folder)
    except OSError:
        return False


def _detach_when_unused(device: Path, folder: Path, held: ExitStack) -> bool:
    """Mark a loop device to be detached when its last user goes, and return whether that worked.

    The device stays open until ``held`` ends.
    """
    try:
        descriptor = os.open(device, os.O_RDONLY)
        held.callback(os.close, descriptor)
        # Check again: only now that the device is open can no other program be given it.
        if not _is_backed_under(device, folder):
            return False
        fcntl.ioctl(descriptor, _LOOP_CLR_FD)
    except OSError:
        return False
    return True
