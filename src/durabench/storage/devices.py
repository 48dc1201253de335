"""What the kernel says about the block devices under a mount."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.system.linux.mount_table import Mount

_BY_NUMBER = Path("/sys/dev/block")


def device_name(number: int) -> str:
    """Return the kernel's name for a block device, such as ``dm-0``, which sysfs and /proc use."""
    return (_BY_NUMBER / f"{os.major(number)}:{os.minor(number)}").resolve().name


@contextmanager
def opened_device(number: int) -> Iterator[int]:
    """Open the block device that has this number, for reading only."""
    device = os.open(Path("/dev", device_name(number)), os.O_RDONLY)
    try:
        status = os.fstat(device)
        # A container's /dev may use the name for something else.
        if not stat.S_ISBLK(status.st_mode) or status.st_rdev != number:
            raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))
        yield device
    finally:
        os.close(device)


def block_devices(mount: Mount) -> list[Path]:
    """Return the sysfs folder of each block device that the mounted filesystem is on."""
    device = _BY_NUMBER / (mount.device_number or "none")
    if device.exists():
        return [device.resolve()]
    if not mount.source.startswith("/dev/"):
        return []
    # btrfs reports a device number of its own, and may span several devices.
    name = Path(os.path.realpath(mount.source)).name
    for member in Path("/sys/fs/btrfs").glob("*/devices/*"):
        if member.name == name:
            return [sibling.resolve() for sibling in member.parent.iterdir()]
    return [Path("/sys/class/block", name).resolve()]


def write_cache(devices: list[Path]) -> str:
    """Return the cache mode of the drives under these devices, or an empty string if it is unknown.

    One drive in ``write back`` mode decides it, because that drive can lose what was not flushed.
    """
    modes = set()
    for device in devices:
        disk = device.parent if (device / "partition").exists() else device
        if below := [slave.resolve() for slave in disk.glob("slaves/*")]:
            modes.add(write_cache(below))
            continue
        try:
            modes.add((disk / "queue/write_cache").read_text().strip())
        except OSError:
            modes.add("")
    if "write back" in modes:
        return "write back"
    return "write through" if modes == {"write through"} else ""
