"""What durabench must know about a type of filesystem, and the helpers that the types share."""

import fcntl
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from durabench.records.sizes import MIB
from durabench.system.linux.loops import Loop

#: The value of one feature: a switch, a size in bytes, or the name of an algorithm.
FeatureValue = bool | int | str
#: The choices that mkfs fixed and that bear on what a crash leaves, by name.
Features = Mapping[str, FeatureValue]


class CannotCopyError(Exception):
    """The target has a property that no image can have. The message completes "The target ..."."""


class DiskWrite(NamedTuple):
    """A write that a filesystem sent to its disk, with its place among all that it sent."""

    number: int
    start: int
    size_bytes: int
    #: Returns some of its bytes, given an offset from its start and a length.
    read: Callable[[int, int], bytes]


@dataclass(frozen=True)
class Filesystem:
    """One type of filesystem: how to make it, to force its commits, and to copy a mounted one."""

    #: The command that makes it, without the features and the device.
    mkfs: str
    #: The package that provides that command.
    package: str
    #: Writes out pending metadata as the filesystem's own timer would. It takes the descriptor of
    #: a file of ours on that filesystem, which is open for appending.
    commit: Callable[[int], None]
    #: Reads the features of the mounted filesystem that holds a scratch folder, in which it may
    #: write. It raises ``OSError`` if they cannot be read, and ``CannotCopyError``.
    read_features: Callable[[Path], Features]
    #: Returns the arguments that make mkfs choose the given features, and its defaults for the rest.
    mkfs_arguments: Callable[[Features], list[str]]
    #: The names of the mount options that bear on what a crash leaves, and that work on an image.
    carried: str
    #: What mkfs says when it has failed before its first write, for a reason that soon passes.
    passing_complaints: tuple[str, ...] = ()
    #: Returns the mount options of a directory's filesystem that the mount table does not list.
    unlisted_options: Callable[[Path], list[str]] = lambda directory: []
    #: For each attribute (see chattr) that a directory passes on to its files, the mount option
    #: that has the same effect. A later entry overrides an earlier one.
    attribute_options: Mapping[int, str] = field(default_factory=dict)
    #: Does to an unmounted disk what a boot does before it mounts it. Most filesystems need nothing,
    #: since they recover as they are mounted. It raises ``MountError`` for a disk beyond repair.
    check_at_boot: Callable[[Loop], None] = lambda loop: None
    #: The options that every scratch image is mounted with, ahead of those that were asked for.
    own_options: tuple[str, ...] = ()
    #: Moves what is committed out of the journal, as the kernel may at any time, so that recovery has
    #: less to read. It takes the same descriptor as ``commit``, and may do nothing.
    empty_journal: Callable[[int], None] = lambda neighbour: None
    #: Takes a run's writes, split at the disk's flushes. It returns those that are known to make no
    #: difference to what is recovered, whether they arrive, are torn or are lost before the next flush.
    redundant_writes: Callable[[Sequence[Sequence[DiskWrite]]], Iterable[DiskWrite]] = lambda _: ()
    #: A file's bytes lie on the device where FIEMAP says, and reading them checks nothing.
    plain_extents: bool = False
    #: Two copies of one image can be mounted at the same time, and are never taken for each other.
    mounts_twins: bool = False
    #: The room that an image needs beyond its files, for the journal, the reserves and the least
    #: size that mkfs accepts.
    overhead_bytes: int = 512 * MIB


def commit_by_fsync(neighbour: int) -> None:
    """Commit the journal by flushing one file. All files share it, so their changes go along."""
    os.write(neighbour, b".")
    os.fsync(neighbour)


def query(path: Path, request: int, argument: bytes) -> bytes:
    """Make an ioctl on a file or directory, and return the argument as the kernel filled it in."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return fcntl.ioctl(descriptor, request, argument)
    finally:
        os.close(descriptor)


def switches(flags: int, copied: Mapping[str, int], left_out: Mapping[str, int]) -> dict[str, bool]:
    """Return whether each of the ``copied`` bits is set in a word of feature flags.

    A bit that neither table names may bear on crashes, so it raises ``CannotCopyError``.
    """
    known = sum(copied.values()) | sum(left_out.values())
    if unknown := flags & ~known:
        raise CannotCopyError(f"has a feature that durabench cannot copy (flag {unknown:#x})")
    return {name: bool(flags & bit) for name, bit in copied.items()}


def switch_arguments(features: Features) -> list[str]:
    """Return ``-O on,^off`` for the features that are switches, as mke2fs and mkfs.btrfs take it."""
    words = [
        name if value else f"^{name}" for name, value in features.items() if isinstance(value, bool)
    ]
    return ["-O", ",".join(words)] if words else []
