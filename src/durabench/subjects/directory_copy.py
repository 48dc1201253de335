"""A directory's files held in memory, from which the same directory can be made any number of times."""

import itertools
import math
import os
import stat
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from durabench.records.errors import UntestableError
from durabench.records.sizes import GIB, format_size
from durabench.system.linux.fuse_limits import is_deleted_name, unless_refused

#: A directory that is still changing is read again, up to this many times.
_MOST_READINGS = 50
#: The holes of a sparse file count too, since they are read as zeros.
_MOST_BYTES = GIB
#: A file's times advance in ticks of up to 10 ms. Coarser times than that are not waited for.
_PAUSE_S, _MOST_PAUSES = 0.001, 12
#: Only the newest files are worth a tick each. The times of older ones may be equal.
_MOST_ORDERED = 16
_SECOND_NS = 10**9

#: For each file that must not be opened, by its relative path, what gives its bytes from its size.
Unclosed = Mapping[str, Callable[[int], bytes]]


@dataclass(frozen=True)
class CopiedFile:
    """A file of any type. Two are equal if they have the same type, mode and contents."""

    mode: int
    #: A file's bytes, or where a symbolic link leads.
    data: bytes = field(repr=False)
    attributes: tuple[tuple[str, bytes], ...]
    time_ns: int = field(compare=False)
    #: Hard links to one file share it.
    inode: int = field(compare=False)
    #: Its ``st_ctime``, which no call can set. Only the order of these times can be restored.
    changed_ns: int = field(default=0, compare=False)


@dataclass(frozen=True)
class DirectoryCopy:
    """All that lay under a directory at one moment."""

    #: Each path is relative to the directory, and comes after its parent.
    files: Mapping[str, CopiedFile]
    #: Where the directory was.
    origin: Path

    @classmethod
    def of(
        cls,
        directory: Path,
        earlier: "DirectoryCopy | None" = None,
        unclosed: Unclosed | None = None,
    ) -> "DirectoryCopy":
        """Copy a directory. The bytes that it has in common with an ``earlier`` copy are held once.

        Another thread of a paused writer may be finishing a call, so a reading counts only if nothing
        has changed by its end.
        """
        known: dict[int | str, bytes] = {}
        for name, file in earlier.files.items() if earlier else ():
            known[name] = known[file.inode] = file.data
        unclosed = unclosed or {}
        for _ in range(_MOST_READINGS):
            with suppress(FileNotFoundError, NotADirectoryError):
                listed = _listing_with(directory, unclosed)
                _check_size(listed.values())
                files = {
                    path: _read(directory, path, status, known, unclosed)
                    for path, status in listed.items()
                }
                if _versions(listed) == _versions(_listing_with(directory, unclosed)):
                    return cls(_numbered_apart(files, listed), directory)
        raise UntestableError(
            "The directory kept changing while the writer was paused.",
            "Let nothing but the strategy write there.",
        )

    @property
    def size_bytes(self) -> int:
        return sum({file.inode: len(file.data) for file in self.files.values()}.values())

    @property
    def names_its_origin(self) -> bool:
        """Whether some file holds the directory's own path, and so would be wrong anywhere else."""
        origin = os.fsencode(self.origin)
        return any(origin in f.data for f in self.files.values() if stat.S_ISREG(f.mode))

    @property
    def may_hide_links(self) -> bool:
        """Whether two files are equal, and so may be hard links on a mount that does not show them."""
        files = {f.inode: f.data for f in self.files.values() if stat.S_ISREG(f.mode) and f.data}
        return len(set(files.values())) < len(files)

    @property
    def order(self) -> tuple[str, ...]:
        """The paths, in the order in which their files last changed."""
        return tuple(sorted(self.files, key=lambda name: self.files[name].changed_ns))

    @property
    def digest(self) -> Hashable:
        """It is equal for copies with the same files, whose times come in the same order."""
        files = self.files
        first_names = {file.inode: name for name, file in reversed(list(files.items()))}
        by_time = sorted(files, key=lambda name: files[name].time_ns)
        contents = ((name, hash(files[name]), first_names[files[name].inode]) for name in by_time)
        return hash((*contents, self.order))

    def with_contents(self, contents: Mapping[int, bytes]) -> "DirectoryCopy":
        """Return a copy in which the files with these inodes have other bytes."""
        files = {
            path: replace(file, data=contents.get(file.inode, file.data))
            for path, file in self.files.items()
        }
        return DirectoryCopy(files, self.origin)

    def restore(self, directory: Path) -> None:
        """Make the files in the empty ``directory``. An absolute link into the origin leads there too."""
        first_paths: dict[int, Path] = {}
        # Files are written oldest first, which keeps the order of their times where none can be set.
        for name, file in sorted(self.files.items(), key=lambda item: _turn_of(item[1])):
            path = directory / name
            if stat.S_ISDIR(file.mode):
                path.mkdir()
            elif stat.S_ISLNK(file.mode):
                path.symlink_to(self._moved(os.fsdecode(file.data), directory))
            elif not stat.S_ISREG(file.mode):
                os.mknod(path, file.mode)
            elif file.inode and file.inode in first_paths:
                os.link(first_paths[file.inode], path)
            else:
                first_paths[file.inode] = path
                path.write_bytes(file.data)
            for attribute, value in file.attributes:
                os.setxattr(path, attribute, value)
        # Children come first, as a mode may forbid entry.
        for name, file in reversed(list(self.files.items())):
            path = directory / name
            if path.lstat().st_mode != file.mode:
                with unless_refused():
                    path.chmod(stat.S_IMODE(file.mode))
        with unless_refused():
            self._restore_times(directory)

    def _restore_times(self, directory: Path) -> None:
        """Some loaders resume from the file with the latest ``st_mtime``, or the latest ``st_ctime``."""
        last_ns, order = 0, self.order
        for number, name in enumerate(order):
            path, time_ns = directory / name, self.files[name].time_ns
            for tries in range(_MOST_PAUSES):
                os.utime(path, ns=(time_ns, time_ns), follow_symlinks=False)
                changed_ns = path.lstat().st_ctime_ns
                if changed_ns > last_ns or number < len(order) - _MOST_ORDERED:
                    break
                if changed_ns == time_ns or not changed_ns % _SECOND_NS:
                    break  # The mount has no such time of its own, or only one in whole seconds.
                # From Linux 6.13 on, a time that has just been read advances at once.
                if tries:
                    time.sleep(_PAUSE_S)
            last_ns = changed_ns

    def _moved(self, target: str, directory: Path) -> str:
        if Path(target).is_relative_to(self.origin):
            return str(directory / Path(target).relative_to(self.origin))
        return target


def listing(directory: Path, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yield each relative path with its status, parents first."""
    for name in sorted(os.listdir(directory / prefix)):
        if is_deleted_name(name):
            continue
        path = os.path.join(prefix, name)
        status = os.lstat(directory / path)
        yield path, status
        if stat.S_ISDIR(status.st_mode):
            yield from listing(directory, path)


def _listing_with(directory: Path, unclosed: Unclosed) -> dict[str, os.stat_result]:
    """s3fs does not list a new file until it has been closed."""
    listed = dict(listing(directory))
    for path in unclosed.keys() - listed.keys():
        with suppress(FileNotFoundError):
            listed[path] = os.lstat(directory / path)
    return dict(sorted(listed.items(), key=lambda item: item[0].split(os.sep)))


def _numbered_apart(
    files: Mapping[str, CopiedFile], listed: Mapping[str, os.stat_result]
) -> dict[str, CopiedFile]:
    """Give a number of its own to each file that shares one, and yet is no hard link."""
    counts = Counter(file.inode for file in files.values())
    unused = itertools.count(max(counts, default=0) + 1)
    return {
        path: replace(file, inode=next(unused))
        if counts[file.inode] > 1 and listed[path].st_nlink <= 1
        else file
        for path, file in files.items()
    }


def _turn_of(file: CopiedFile) -> float:
    return -math.inf if stat.S_ISDIR(file.mode) else file.time_ns


def _check_size(statuses: Iterable[os.stat_result]) -> None:
    if sum({status.st_ino: status.st_size for status in statuses}.values()) > _MOST_BYTES:
        raise UntestableError(
            f"The strategy's files are longer than the {format_size(_MOST_BYTES)} that can be copied.",
            "Have it reserve less space while it is tested.",
        )


def _versions(listed: Mapping[str, os.stat_result]) -> list[tuple[str, int, int, int]]:
    return [(path, now.st_ino, now.st_size, now.st_mtime_ns) for path, now in listed.items()]


def _read(
    directory: Path,
    name: str,
    status: os.stat_result,
    known: Mapping[int | str, bytes],
    unclosed: Unclosed,
) -> CopiedFile:
    """``known`` holds the bytes of an earlier copy, by inode and by name."""
    path, data = directory / name, b""
    if contents := unclosed.get(name):
        data = contents(status.st_size)
    elif stat.S_ISREG(status.st_mode):
        data = path.read_bytes()
    elif stat.S_ISLNK(status.st_mode):
        data = os.fsencode(os.readlink(path))
    data = next((known[key] for key in (status.st_ino, name) if known.get(key) == data), data)
    return CopiedFile(
        status.st_mode,
        data,
        attributes_of(path),
        status.st_mtime_ns,
        status.st_ino,
        status.st_ctime_ns,
    )


def attributes_of(path: Path) -> tuple[tuple[str, bytes], ...]:
    """Return the extended attributes that a program has set, where the filesystem has any."""
    try:
        names = sorted(os.listxattr(path, follow_symlinks=False))
        return tuple((name, os.getxattr(path, name)) for name in names if name.startswith("user."))
    except OSError:
        return ()
