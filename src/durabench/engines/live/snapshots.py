"""Copies of the writer's directory at one moment, which can be put back at the same path."""

import os
import time
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from durabench.engines.live.flushed_copies import unless_gone
from durabench.subjects.directory_copy import DirectoryCopy

#: A file's times advance in ticks of up to 10 ms. Coarser times than that are not waited for.
_PAUSE_S, _MOST_PAUSES = 0.001, 12


@dataclass(frozen=True)
class Snapshot:
    """A directory's files, and the order in which they last changed."""

    copy: DirectoryCopy
    #: Some loaders take the file with the latest ``st_ctime``, which no call can set.
    order: tuple[str, ...]

    @classmethod
    def of(cls, directory: Path, earlier: "Snapshot | None" = None) -> "Snapshot":
        copy = DirectoryCopy.of(directory, earlier.copy if earlier else None)
        changed_ns = dict.fromkeys(copy.files, 0)
        for name in copy.files:
            with unless_gone():
                changed_ns[name] = os.lstat(directory / name).st_ctime_ns
        return cls(copy, tuple(sorted(changed_ns, key=changed_ns.__getitem__)))

    @property
    def digest(self) -> Hashable:
        """It is equal for snapshots with the same files, whose times come in the same order."""
        files = self.copy.files
        first_names = {file.inode: name for name, file in reversed(list(files.items()))}
        by_time = sorted(files, key=lambda name: files[name].time_ns)
        contents = ((name, hash(files[name]), first_names[files[name].inode]) for name in by_time)
        return hash((*contents, self.order))

    def restore(self, directory: Path) -> None:
        """Make the files in the empty ``directory``."""
        self.copy.restore(directory)
        last_ns = 0
        for name in self.order:
            path = directory / name
            time_ns = self.copy.files[name].time_ns
            for tries in range(_MOST_PAUSES):
                os.utime(path, ns=(time_ns, time_ns), follow_symlinks=False)
                if (changed_ns := path.lstat().st_ctime_ns) > last_ns:
                    break
                # From Linux 6.13 on, a time that has just been read advances at once.
                if tries:
                    time.sleep(_PAUSE_S)
            last_ns = changed_ns
