"""Loop devices that the kernel detaches by itself once their last user has gone."""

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
_DROP_CACHE = 0x1261
_AUTOCLEAR, _DIRECT_IO = 4, 16
#: struct loop_config: the file, the block size, and loop_info64's flags and file name.
_CONFIG = struct.Struct("=II52xI64s176x")
_ATTEMPTS = 100
_RELEASE_WAIT_S = 20.0


@dataclass(frozen=True)
class Loop:
    """A device on a file of our own making: the only thing that durabench ever formats."""

    path: Path
    descriptor: int

    def prefer_direct_io(self) -> None:
        """Takes larger sectors if that is what direct I/O on the file needs."""
        if not is_direct(self.path):
            try:
                fcntl.ioctl(self.descriptor, _SET_BLOCK_SIZE, 4096)
                fcntl.ioctl(self.descriptor, _SET_DIRECT_IO, 1)
            except OSError:
                fcntl.ioctl(self.descriptor, _SET_BLOCK_SIZE, 512)

    def drop_cache(self) -> None:
        """Writes out and forgets what the kernel holds of this one device."""
        fcntl.ioctl(self.descriptor, _DROP_CACHE)

    def wait_until_unmounted(self) -> None:
        """A filesystem that lived on would be handed to the next mount, with all its cache."""
        deadline_s = time.monotonic() + _RELEASE_WAIT_S
        while time.monotonic() < deadline_s:
            try:
                os.close(os.open(self.path, os.O_RDONLY | os.O_EXCL))
                return
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
            time.sleep(0.005)
        raise UntestableError(
            "The scratch filesystem stayed in use after it was unmounted.",
            "Stop whatever holds files open on it, and run again.",
        )


def is_direct(device: Path) -> bool:
    """Whether the device really bypasses the page cache of its file."""
    return Path("/sys/block", device.name, "loop/dio").read_text().strip() == "1"


def backing_file(device: Path) -> Path:
    name = Path("/sys/block", device.name, "loop/backing_file").read_bytes()
    return Path(os.fsdecode(name.removesuffix(b"\n")))


@contextmanager
def attached(image: Path) -> Iterator[Loop]:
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
    config = _CONFIG.pack(file, 512, _AUTOCLEAR | _DIRECT_IO, b"durabench")
    buffered = _CONFIG.pack(file, 512, _AUTOCLEAR, b"durabench")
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
                    time.sleep(0.001 * attempt)
                else:
                    raise
    raise OSError(errno.EBUSY, "every free one was taken by another program")
