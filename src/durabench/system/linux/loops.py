"""Loop devices, which present an image file as a disk.

Each is set to detach itself when its last user has gone, so even a killed run leaves none behind.
"""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from durabench.records.errors import UntestableError
from durabench.system.processes.children import uninterrupted

CONTROL = Path("/dev/loop-control")

_GET_FREE, _CONFIGURE, _SET_BLOCK_SIZE, _SET_DIRECT_IO = 0x4C82, 0x4C0A, 0x4C09, 0x4C08
_DROP_CACHE = 0x1261  # BLKFLSBUF
_AUTOCLEAR, _DIRECT_IO = 4, 16
_SECTOR_BYTES, _LARGE_SECTOR_BYTES = 512, 4096
#: struct loop_config: the file, the block size, and loop_info64's flags and file name.
_CONFIG = struct.Struct("=II52xI64s176x")
_ATTEMPTS = 100
#: Each attempt to get a device waits this much longer than the one before.
_BACK_OFF_S = 0.001
_RELEASE_WAIT_S, _RELEASE_POLL_S = 20.0, 0.005


@dataclass(frozen=True)
class Loop:
    """An open loop device on a file that durabench made. It formats no other kind of device."""

    path: Path
    descriptor: int

    def prefer_direct_io(self) -> None:
        """Turn direct I/O on if larger sectors make it possible. Otherwise change nothing."""
        if not is_direct(self.path):
            try:
                fcntl.ioctl(self.descriptor, _SET_BLOCK_SIZE, _LARGE_SECTOR_BYTES)
                fcntl.ioctl(self.descriptor, _SET_DIRECT_IO, 1)
            except OSError:
                fcntl.ioctl(self.descriptor, _SET_BLOCK_SIZE, _SECTOR_BYTES)

    def drop_cache(self) -> None:
        """Write out and drop the kernel's cached pages of this one device."""
        fcntl.ioctl(self.descriptor, _DROP_CACHE)

    def wait_until_unmounted(self) -> None:
        """Wait until the kernel has let go of the filesystem that was mounted from this device.

        Until then, a new mount would get that same filesystem back, with everything in its cache.
        """
        deadline_s = time.monotonic() + _RELEASE_WAIT_S
        while time.monotonic() < deadline_s:
            try:
                os.close(os.open(self.path, os.O_RDONLY | os.O_EXCL))
                return
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
            time.sleep(_RELEASE_POLL_S)
        raise UntestableError(
            "The scratch filesystem stayed in use after it was unmounted.",
            "Stop whatever holds files open on it, and run again.",
        )


def is_direct(device: Path) -> bool:
    """Return whether the device really bypasses the page cache of its file."""
    return Path("/sys/block", device.name, "loop/dio").read_text().strip() == "1"


def backing_file(device: Path) -> Path:
    """Return the file behind a loop device. Raises ``OSError`` if the device is not attached."""
    name = Path("/sys/block", device.name, "loop/backing_file").read_bytes()
    return Path(os.fsdecode(name.removesuffix(b"\n")))


@contextmanager
def attached(image: Path) -> Iterator[Loop]:
    """Attach a free loop device to an image file, and hold it open until the block ends."""
    with ExitStack() as cleanup:
        with uninterrupted(), image.open("r+b", buffering=0) as file:
            try:
                loop = _attach(file.fileno())
            except OSError as error:
                raise UntestableError(
                    f"No loop device could be set up ({error.strerror}).",
                    "Run as root on Linux 5.8 or later; give a container --privileged -v /dev:/dev.",
                ) from None
            cleanup.callback(os.close, loop.descriptor)
        yield loop


def _attach(file: int) -> Loop:
    """Attach a device with direct I/O, or without it if the file's filesystem has none."""
    config = _CONFIG.pack(file, _SECTOR_BYTES, _AUTOCLEAR | _DIRECT_IO, b"durabench")
    buffered = _CONFIG.pack(file, _SECTOR_BYTES, _AUTOCLEAR, b"durabench")
    with CONTROL.open("rb", buffering=0) as control:
        for attempt in range(_ATTEMPTS):
            path = Path(f"/dev/loop{fcntl.ioctl(control, _GET_FREE)}")
            descriptor = -1
            try:
                descriptor = os.open(path, os.O_RDWR)
                fcntl.ioctl(descriptor, _CONFIGURE, config)
                return Loop(path, descriptor)
            except OSError as error:
                if descriptor >= 0:
                    os.close(descriptor)
                if error.errno == errno.EINVAL and config != buffered:
                    config = buffered
                elif error.errno in (errno.EBUSY, errno.ENXIO):
                    # Another program took the device first, or is still letting go of it.
                    time.sleep(_BACK_OFF_S * attempt)
                else:
                    raise
    raise OSError(errno.EBUSY, "every free one was taken by another program")
