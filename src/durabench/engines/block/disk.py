"""A loop device on the recorder. It stays attached, and is handed new contents between mounts."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from durabench.engines.block import fuse
from durabench.engines.block.extents import ExtentMap
from durabench.engines.block.recorder import DiskContents, Recorder
from durabench.records.errors import UntestableError
from durabench.storage.filesystems import FilesystemSpec, make_filesystem
from durabench.system.linux import loops, mounts

#: The directory under test, and the file beside it through which commits are forced.
DIRECTORY, NEIGHBOUR = "checkpoints", "neighbour"


@dataclass(frozen=True)
class Disk:
    recorder: Recorder
    loop: loops.Loop
    filesystem: FilesystemSpec
    point: Path

    def load(self, contents: DiskContents) -> None:
        self.loop.wait_until_unmounted()
        # Twice: what is dirty belongs to the old contents, and nothing cached may outlive them.
        self.loop.drop_cache()
        self.recorder.load(contents)
        self.loop.drop_cache()

    def format(self, log: Path) -> None:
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
        """The root. A filesystem that does not mount raises ``MountError``."""
        name, options = self.filesystem.name, (*self.filesystem.mount_options, *more_options)
        with mounts.mounted(name, str(self.loop.path), options, self.point, _open_unnamed) as root:
            yield root


def _open_unnamed(root: int) -> None:
    """ext4 stores its mount point when a file is first opened, and recordings must hold no path."""
    with suppress(OSError):
        os.close(os.open(NEIGHBOUR, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=root))


@contextmanager
def attached_disk(recorder: Recorder, filesystem: FilesystemSpec, folder: Path) -> Iterator[Disk]:
    file, point = folder / "disk", folder / "mount"
    file.touch()
    point.mkdir(exist_ok=True)
    recorder.load(DiskContents(ExtentMap(), (), folder / "overlay", indexed=False))
    with ExitStack() as stack:
        # Closed at once: only if the recorder alone holds it does its death free all who wait.
        with open(fuse.DEVICE, "r+b", buffering=0) as device:
            options = (f"fd={device.fileno()}", *fuse.MOUNT_OPTIONS)
            stack.enter_context(mounts.mounted("fuse", "durabench", options, file))
            recorder.connect(device.fileno())
        yield Disk(recorder, stack.enter_context(loops.attached(file)), filesystem, point)
