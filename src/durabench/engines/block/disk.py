"""The simulated disk: a loop device whose backing file is served by the recorder.

The device stays attached for a whole search. Between two mounts, the recorder swaps its contents.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from durabench.engines.block import fuse
from durabench.engines.block.recorder import DiskContents, Recorder
from durabench.engines.extents import ExtentMap
from durabench.records.errors import UntestableError
from durabench.storage.filesystems import FilesystemSpec, make_filesystem
from durabench.system.linux import fuse_device, loops, mounts

#: The directory under test, and the file beside it through which commits are forced.
DIRECTORY, NEIGHBOUR = "checkpoints", "neighbour"


@dataclass(frozen=True)
class Disk:
    """A recorded block device, with the filesystem to make on it and the place to mount that."""

    recorder: Recorder
    loop: loops.Loop
    filesystem: FilesystemSpec
    point: Path
    #: The log for the writes to a crash state, which the next state reuses.
    overlay: Path

    def load(self, contents: DiskContents) -> None:
        """Replace what the disk holds, once its filesystem is unmounted."""
        self.loop.wait_until_unmounted()
        # The first drop writes dirty blocks out to the old contents, where they belong. The second
        # forgets any block of the old contents that was read in the meantime.
        self.loop.drop_cache()
        self.recorder.load(contents)
        self.loop.drop_cache()

    def format(self, log: Path) -> None:
        """Make a new filesystem, record that in ``log``, and check that flushes are recorded."""
        self.load(DiskContents(ExtentMap(), (), log))
        make_filesystem(self.filesystem, self.loop)
        before = self.recorder.requests
        os.fsync(self.loop.descriptor)
        if self.recorder.requests == before:
            raise UntestableError(
                f"{self.loop.path} drops cache flushes, so none could be recorded.",
                f"Write 'write back' to /sys/block/{self.loop.path.name}/queue/write_cache.",
            )

    @contextmanager
    def mounted(self, *more_options: str) -> Iterator[Path]:
        """Recover and mount the filesystem as a boot does, and yield its root.

        A filesystem that cannot be recovered or mounted raises ``MountError``.
        """
        self.filesystem.row.check_at_boot(self.loop)
        name, options = self.filesystem.name, (*self.filesystem.mount_options, *more_options)
        with mounts.mounted(name, str(self.loop.path), options, self.point, _open_unnamed) as root:
            yield root


def _open_unnamed(root: int) -> None:
    """Open a file before the mount has a path.

    ext4 writes its mount point to the disk when the first file is opened, and a recording must not
    hold any path of this machine.
    """
    with suppress(OSError):
        os.close(os.open(NEIGHBOUR, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=root))


@contextmanager
def attached_disk(
    recorder: Recorder, filesystem: FilesystemSpec, folder: Path, point: Path | None = None
) -> Iterator[Disk]:
    """Yield an empty disk that ``recorder`` serves. Its files go in ``folder``.

    So does its mount point, unless ``point`` gives another.
    """
    file, overlay, point = folder / "disk", folder / "overlay", point or folder / "mount"
    file.touch()
    point.mkdir(exist_ok=True)
    recorder.load(DiskContents(ExtentMap(), (), overlay, indexed=False))
    with ExitStack() as stack:
        # Our descriptor is closed at once, so that the recorder holds the only one. If it dies, the
        # kernel then fails every request, and nobody waits for ever.
        with open(fuse_device.DEVICE, "r+b", buffering=0) as device:
            options = (f"fd={device.fileno()}", *fuse.MOUNT_OPTIONS)
            stack.enter_context(mounts.mounted("fuse", "durabench", options, file))
            recorder.connect(device.fileno())
        yield Disk(recorder, stack.enter_context(loops.attached(file)), filesystem, point, overlay)
