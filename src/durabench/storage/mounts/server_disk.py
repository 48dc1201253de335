"""A server's disk: ext4 in an image file, under which the power can be cut.

A cut keeps what the filesystem had written to the image, and loses what it still held in memory.
"""

import os
from contextlib import ExitStack
from pathlib import Path

from durabench.records.errors import UntestableError
from durabench.records.sizes import GIB
from durabench.storage.filesystems import FilesystemSpec, make_filesystem
from durabench.storage.filesystems.programs import program_failure, run_program
from durabench.storage.images import evict_image
from durabench.system.linux import loops, mounts
from durabench.system.linux.cache import evict_tree

#: The journal is committed only on demand, so that what a cut keeps does not depend on the clock.
#: Discards keep the image sparse, and so quick to copy.
FILESYSTEM = FilesystemSpec("ext4", ("commit=3600", "discard"))
#: MinIO refuses uploads unless it has far more room than they need. Only what is written takes space.
_ROOM_FACTOR, _SPARE_BYTES = 4, 3 * GIB
_MOST_COPIES = 20
#: In a block device's ``stat``: the counts of writes, of requests in flight, and of discards.
_WRITES, _IN_FLIGHT, _DISCARDS = 4, 8, 11


class ServerDisk:
    """A mounted image. The server keeps its files in ``data``."""

    def __init__(self, folder: Path) -> None:
        self._image, self._point = folder / "backing" / "image", folder / "disk"
        self.data = self._point / "data"
        self._mounted = ExitStack()
        self._device = Path()

    def format(self, room_bytes: int) -> None:
        self._image.parent.mkdir()
        self._point.mkdir()
        with self._image.open("xb") as file:
            file.truncate((_ROOM_FACTOR * room_bytes + _SPARE_BYTES) // GIB * GIB)
        with loops.attached(self._image) as loop:
            make_filesystem(FILESYSTEM, loop)
            self._mount(loop)
        self.data.mkdir()

    def close(self) -> None:
        self._mounted.close()

    def flush(self) -> None:
        descriptor = os.open(self._point, os.O_RDONLY)
        try:
            mounts.write_back(descriptor)
        finally:
            os.close(descriptor)

    def commit(self) -> None:
        """Commit the journal, by flushing a file that is none of the server's."""
        with open(self._point / "neighbour", "ab", buffering=0) as file:
            file.write(b".")
            os.fsync(file.fileno())

    def evict(self) -> bool:
        return evict_tree(self.data) and evict_image(self.data)

    def cut_power(self) -> None:
        """Mount a copy of the image in place of the filesystem, whose server must be dead."""
        copy = self._image.with_name("cut")
        self._copy_while_idle(copy)
        self.close()
        copy.replace(self._image)
        with loops.attached(self._image) as loop:
            self._mount(loop)

    def _mount(self, loop: loops.Loop) -> None:
        self._device = loop.path
        name, options = FILESYSTEM.name, FILESYSTEM.mount_options
        self._mounted.enter_context(mounts.mounted(name, str(loop.path), options, self._point))

    def _copy_while_idle(self, copy: Path) -> None:
        """A copy during which the kernel wrote would be a disk that no cut can leave."""
        for _ in range(_MOST_COPIES):
            before = self._counts()
            copy.unlink(missing_ok=True)
            command = ["cp", "--sparse=always", str(self._image), str(copy)]
            status, complaint = run_program(command, "coreutils")
            if status:
                reason = complaint.rpartition(": ")[2]
                raise program_failure(f"The server's disk was not copied ({reason}).", "coreutils")
            if before == self._counts() and not before[1]:
                return
        raise UntestableError(
            "The server's disk kept changing after the server was killed.",
            "Run again when the machine is quieter.",
        )

    def _counts(self) -> tuple[int, ...]:
        fields = Path("/sys/block", self._device.name, "stat").read_text().split()
        return tuple(int(fields[index]) for index in (_WRITES, _IN_FLIGHT, _DISCARDS))
