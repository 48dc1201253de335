"""A directory on whatever is mounted there, as storage."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from durabench.storage.filesystems import FILESYSTEMS, FilesystemSpec
from durabench.storage.filesystems.likeness import like_target
from durabench.storage.storage import Storage
from durabench.system.linux.cache import evict_tree, flush_tree
from durabench.system.scratch.folders import scratch_folder

_USUAL_FILESYSTEM = "ext4"


class Directory(Storage):
    """A directory that the user named, or else the one in which a saver happens to be tested."""

    @contextmanager
    def fresh(self, room_bytes: int) -> Iterator[Path]:
        with scratch_folder(self.directory) as scratch:
            # This commits the deletion of earlier scratch files, which would else be timed with ours.
            flush_tree(scratch)
            yield scratch

    def evict(self, directory: Path) -> bool:
        return evict_tree(directory)

    def image_filesystem(self) -> FilesystemSpec:
        if not self.target.asked:
            # The verdict is about the saver, so the oddities of this mount must not decide it.
            known = self.target.filesystem in FILESYSTEMS
            return FilesystemSpec(self.target.filesystem if known else _USUAL_FILESYSTEM)
        return self._like_target

    @cached_property
    def _like_target(self) -> FilesystemSpec:
        """It is worked out only once, because that takes a trial image."""
        return like_target(self.directory, self.target)
