"""A scratch filesystem in an image file on the target, for timing one filesystem against another."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.records.sizes import MIB, format_size
from durabench.storage.filesystems import FilesystemSpec, check_mountable, make_filesystem, refused
from durabench.system.linux import loops, mounts
from durabench.system.linux.cache import evict_tree, flush_tree
from durabench.system.linux.mount_table import mount_of
from durabench.system.scratch.folders import remove_tree


def image_bytes(filesystem: FilesystemSpec, size_bytes: int) -> int:
    """The disk that an image takes to hold this much in files, without being nearly full."""
    return (size_bytes * 5 // 4 + filesystem.row.overhead_bytes) // MIB * MIB


@contextmanager
def image_target(
    scratch: Path, filesystem: FilesystemSpec, size_bytes: int, *, reserve: bool = True
) -> Iterator[Path]:
    """An empty directory on a new filesystem. ``reserve`` takes all of the image's disk at once."""
    check_mountable(filesystem)
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix=f"{filesystem.name}-", dir=scratch))
        cleanup.callback(remove_tree, folder)
        image, point = folder / "backing" / "image", folder / "mount"
        image.parent.mkdir()
        point.mkdir()
        _create(image, image_bytes(filesystem, size_bytes), reserve)
        # Once mounted, the device is held by the mount alone, and by no child forked later.
        with loops.attached(image) as loop:
            loop.prefer_direct_io()
            make_filesystem(filesystem, loop)
            try:
                cleanup.enter_context(
                    mounts.mounted(filesystem.name, str(loop.path), filesystem.mount_options, point)
                )
            except mounts.MountError as error:
                raise refused(filesystem, error) from None
        (point / "target").mkdir()
        yield point / "target"


def _create(image: Path, size_bytes: int, reserve: bool) -> None:
    with image.open("xb") as file:
        try:
            file.truncate(size_bytes)
            if reserve:
                os.posix_fallocate(file.fileno(), 0, size_bytes)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise BadInputError(
                    f"The target cannot hold a {format_size(size_bytes)} image ({error.strerror}). "
                    "Free some space, or try a smaller --size."
                ) from None


def _device(directory: Path) -> Path:
    mount = mount_of(directory)
    if mount is None or not mount.source.startswith("/dev/loop"):
        raise ValueError(f"{directory} is not on an image")
    return Path(mount.source)


def image_io_mode(directory: Path) -> str:
    """``direct`` or ``buffered``: how the image under ``directory`` really reaches the target."""
    return "direct" if loops.is_direct(_device(directory)) else "buffered"


def evict_image(directory: Path) -> bool:
    """Whether the image under ``directory`` is out of the target's cache too.

    A restore is cold only if it is. Call this after evicting the files themselves.
    """
    folder = loops.backing_file(_device(directory)).parent
    flush_tree(folder)
    return evict_tree(folder)
