"""A scratch filesystem in an image file, as storage. ``--fs`` asks for one."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from durabench.records.schema import Note, Target
from durabench.records.verdicts import EngineName
from durabench.storage.directory import Directory
from durabench.storage.filesystems import FilesystemSpec
from durabench.storage.images import evict_image, image_bytes, image_io_mode, image_target
from durabench.storage.storage import Storage
from durabench.system.linux.cache import evict_tree
from durabench.system.linux.mounts import try_to_keep_mounts_private


@dataclass(frozen=True, eq=False)
class Image(Storage):
    """A filesystem that is made anew, in a file in the user's directory, each time that it is used."""

    filesystem: FilesystemSpec = field(kw_only=True)

    power_cut_engine = EngineName.BLOCK
    mounted_by_us = True

    @classmethod
    def on(cls, host: Directory, filesystem: FilesystemSpec) -> "Image":
        under = host.target
        target = Target(
            name=f"{filesystem} image on {under.name}",
            filesystem=str(filesystem),
            mount_options=",".join(filesystem.options),
            image=True,
            # An image is no more durable than a directory that the user asked about.
            volatile=under.asked and under.volatile,
            host_name=under.name if under.asked else "",
            host_filesystem=under.filesystem if under.asked else "",
            host_mount_options=under.mount_options if under.asked else "",
            directory=under.directory,
        )
        return cls(host.directory, target, hosts=host.hosts, filesystem=filesystem)

    @contextmanager
    def fresh(self, room_bytes: int) -> Iterator[Path]:
        with (
            Directory(self.directory, self.target).fresh(room_bytes) as scratch,
            image_target(scratch, self.filesystem, room_bytes) as mounted,
        ):
            yield mounted

    def evict(self, directory: Path) -> bool:
        return evict_tree(directory) and evict_image(directory)

    def image_filesystem(self) -> FilesystemSpec:
        return self.filesystem

    def disk_bytes(self, room_bytes: int) -> int:
        return image_bytes(self.filesystem, room_bytes)

    def timing_notes(self, directory: Path) -> list[Note]:
        if image_io_mode(directory) == "direct":
            return []
        message = (
            f"{self.target.name} reaches its target through the page cache, not by direct I/O."
        )
        return [Note(message=message, remedy="Keep the image on a local disk.")]


def hide_mounts_of(storages: Iterable[Storage]) -> None:
    """If durabench mounts any of these, keep this process's later mounts to itself and its children.

    The kernel then unmounts each image and frees its loop device when the run dies, even of SIGKILL.
    """
    if sys.platform == "linux" and any(storage.mounted_by_us for storage in storages):
        try_to_keep_mounts_private()
