"""The kernel's FUSE device, which the block recorder and the served mounts need."""

import os

from durabench.records.errors import UntestableError
from durabench.system.linux import mounts

DEVICE = "/dev/fuse"


def check_fuse() -> None:
    """Raise ``UntestableError``, with the remedy, unless this process can mount a FUSE filesystem."""
    try:
        os.close(os.open(DEVICE, os.O_RDWR))
        mounts.probe("fuse")
    except OSError as error:
        raise UntestableError(
            f"FUSE is not available ({DEVICE}: {error.strerror}).",
            "Run modprobe fuse, or give the container --device /dev/fuse.",
        ) from None
