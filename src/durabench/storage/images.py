"""A scratch filesystem in an image file on the target, for timing one filesystem against another."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.records.sizes import MIB, format_size
from durabench.storage.filesystems import FilesystemSpec, check_mountable
from durabench.storage.filesystems.making import new_filesystem
from durabench.system.linux import loops, mounts
from durabench.system.linux.cache import evict_tree, flush_tree
from durabench.system.linux.mount_table import mount_of
from durabench.system.scratch.folders import remove_tree, scratch_folder

#: An image has this much room for each byte of its files, since a nearly full filesystem is slower.
_ROOM_PER_BYTE = 1.25


def image_bytes(filesystem: FilesystemSpec, size_bytes: int) -> int:
    """Return the size of an image that holds this much in files, in whole MiB."""
    return (int(size_bytes * _ROOM_PER_BYTE) + filesystem.row.overhead_bytes) // MIB * MIB


@contextmanager
def image_target(
    scratch: Path, filesystem: FilesystemSpec, size_bytes: int, *, reserve: bool = True
) -> Iterator[Path]:
    """Yield an empty directory on a new filesystem with room for ``size_bytes`` of files.

    With ``reserve``, the whole image is allocated at once. Otherwise it is a sparse file.
    """
    check_mountable(filesystem)
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix=f"{filesystem.name}-", dir=scratch))
        cleanup.callback(remove_tree, folder)
        image, point = folder / "backing" / "image", folder / "mount"
        image.parent.mkdir()
        point.mkdir()
        _create(image, image_bytes(filesystem, size_bytes), reserve)
        # Our descriptor of the device is closed once it is mounted, so that no child that is
        # forked later inherits it and keeps the device attached.
        with loops.attached(image) as loop:
            loop.prefer_direct_io()
            cleanup.enter_context(new_filesystem(filesystem, loop, point))
        (point / "target").mkdir()
        yield point / "target"


def _create(image: Path, size_bytes: int, reserve: bool) -> None:
    with image.open("xb") as file:
        try:
            file.truncate(size_bytes)
            if reserve:
                os.posix_fallocate(file.fileno(), 0, size_bytes)
        except OSError as error:
            # A target that cannot allocate ahead gets a sparse image.
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise BadInputError(
                    f"The target cannot hold a {format_size(size_bytes)} image ({error.strerror}). "
                    "Free some space, or try a smaller --size."
                ) from None


def _device(directory: Path) -> Path:
    """Return the loop device of the image that holds ``directory``."""
    mount = mount_of(directory)
    if mount is None or not mount.source.startswith("/dev/loop"):
        raise ValueError(f"{directory} is not on an image")
    return Path(mount.source)


def image_io_mode(directory: Path) -> str:
    """Return how the image under ``directory`` writes to the target: ``direct`` or ``buffered``."""
    return "direct" if loops.is_direct(_device(directory)) else "buffered"


def evict_image(directory: Path) -> bool:
    """Evict the image under ``directory`` from the target's cache, and return whether that worked.

    A restore is cold only if both the files and their image are evicted. Evict the files first.
    """
    folder = loops.backing_file(_device(directory)).parent
    flush_tree(folder)
    return evict_tree(folder)


def check_options(filesystem: FilesystemSpec, directory: Path) -> None:
    """Raise ``BadInputError``, with the kernel's reason, if it refuses the mount options."""

    def mount_once(scratch: Path) -> None:
        with image_target(scratch, filesystem, 0, reserve=False):
            pass

    if filesystem.options:
        with scratch_folder(directory) as scratch:
            mounts.call_with_private_mounts(lambda: mount_once(scratch))
