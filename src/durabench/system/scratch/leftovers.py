"""Lets go of the mounts and loop devices that a dead run left under its folder."""

import fcntl
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from durabench.system.linux.libc import LIBC
from durabench.system.linux.mount_table import Mount, mount_table

_MNT_FORCE, _MNT_DETACH, _UMOUNT_NOFOLLOW = 1, 2, 8
_LOOP_CLR_FD = 0x4C01
_UNMOUNT_WAIT_S = 30


def release_under(folder: Path) -> list[str]:
    """Returns what was released, in words. ``folder`` is resolved, and must be one that we made."""
    if sys.platform != "linux":
        return []
    table = mount_table()
    mounts = _under(folder, table)
    elsewhere = {mount.device_number for mount in table if mount not in mounts}
    with ExitStack() as held:
        # Claimed before any unmount, which takes the path out of a backing file's name.
        loops = [device for device in _loops_under(folder) if _claim(device, folder, held)]
        # Aborted early, or letting go of what is stored on one would wait for it for ever.
        # One that is mounted elsewhere too is somebody else's, and is only unmounted here.
        for mount in mounts:
            if mount.is_fuse and mount.device_number not in elsewhere:
                _abort(mount)
        left = _unmount_all(folder) if mounts else []
    gone = [f"mount {mount.point}" for mount in mounts if mount not in left]
    return [*gone, *(f"loop device {device}" for device in loops)]


def _under(folder: Path, table: list[Mount]) -> list[Mount]:
    return [mount for mount in table if mount.point.is_relative_to(folder)]


def _unmount_all(folder: Path) -> list[Mount]:
    """Those that stay. One mount can hide another, so it goes round while that helps."""
    mounts = _under(folder, mount_table())
    while True:
        for mount in sorted(mounts, key=lambda mount: -len(mount.point.parts)):
            _unmount(mount)
        left = _under(folder, mount_table())
        if not left or len(left) >= len(mounts):
            return left
        mounts = left


def _abort(mount: Mount) -> None:
    major, minor = map(int, mount.device_number.split(":"))
    try:
        Path(f"/sys/fs/fuse/connections/{major << 20 | minor}/abort").write_text("1")
    except OSError:
        # The control filesystem is not mounted. A forced unmount aborts too, even if it then fails.
        LIBC.umount2(os.fsencode(mount.point), _MNT_FORCE | _UMOUNT_NOFOLLOW)


def _unmount(mount: Mount) -> None:
    if LIBC.umount2(os.fsencode(mount.point), _MNT_DETACH | _UMOUNT_NOFOLLOW) == 0:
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
        backing = Path("/sys/block", device.name, "loop/backing_file").read_bytes()
    except OSError:
        return False
    return Path(os.fsdecode(backing.removesuffix(b"\n"))).is_relative_to(folder)


def _claim(device: Path, folder: Path, held: ExitStack) -> bool:
    """Marks it to be detached when its last user goes, and holds it open until ``held`` ends."""
    try:
        descriptor = os.open(device, os.O_RDONLY)
        held.callback(os.close, descriptor)
        # Asked again now that it is open, and so cannot pass to another program.
        if not _is_backed_under(device, folder):
            return False
        fcntl.ioctl(descriptor, _LOOP_CLR_FD)
    except OSError:
        return False
    return True
