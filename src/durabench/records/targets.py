"""What a target's filesystem and mount options say about durability."""

import re

from durabench.records.schema import Target
from durabench.records.verdicts import MOUNT_FAULTS, Fault

MEMORY_FILESYSTEMS = frozenset({"tmpfs", "ramfs", "devtmpfs", "hugetlbfs", "rootfs"})
OVERLAY_FILESYSTEMS = frozenset({"overlay", "fuse.fuse-overlayfs"})
#: These keep their files on a disk of this machine, and promise what POSIX does. The list names what
#: is known to be local, so that a network filesystem that we have never met is not taken for one.
_DISK_FILESYSTEMS = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "nilfs2"}
)
_OPTIONS_WITHOUT_FLUSHES = frozenset(
    {"barrier=0", "barrier=none", "nobarrier", "nostrictsync", "volatile", "fsync=volatile"}
)
_CHANGES_RECOVERY = re.compile(
    r"data=(writeback|journal)|noauto_da_alloc|auto_da_alloc=0|nodelalloc|journal_async_commit"
    r"|nodatacow|nodatasum|dax(=always)?|notreelog|flushoncommit|wsync|sync|dirsync"
)


def filesystem_type(target: Target) -> str:
    """Return ``ext4`` for ``ext4:data=journal``, which is how an image names its filesystem."""
    return target.filesystem.partition(":")[0]


def _options(filesystem: str, mount_options: str) -> set[str]:
    return {*filesystem.partition(":")[2].split(","), *mount_options.split(",")}


def option_without_flushes(filesystem: str, mount_options: str) -> str:
    """Return the mount option, if there is one, under which fsync never reaches the medium."""
    return min(_options(filesystem, mount_options) & _OPTIONS_WITHOUT_FLUSHES, default="")


def why_not_durable(target: Target) -> str:
    """Say why nothing on this target can survive a power cut, or return nothing if it can."""
    if target.volatile:
        return "It lives in memory, so a power cut or a reboot loses everything on it."
    if option := option_without_flushes(target.filesystem, target.mount_options):
        return f"It is mounted with {option}, so no flush reaches the medium."
    if option := option_without_flushes("", target.host_mount_options):
        return f"Its directory is mounted with {option}, so no flush reaches the medium."
    return ""


def on_local_disk(target: Target) -> bool:
    """Whether the target's files are known to lie on a disk of this machine.

    Only then can an image or the model stand for it. A network or FUSE mount may answer a flush and
    keep nothing, and an overlay hides what lies under it.
    """
    under = target.host_filesystem or filesystem_type(target)
    return under in _DISK_FILESYSTEMS and not target.volatile


def is_remote(target: Target) -> bool:
    """Whether another program or machine may be serving the target, as with NFS and FUSE."""
    return not (
        on_local_disk(target) or target.volatile or target.filesystem in OVERLAY_FILESYSTEMS
    )


def is_served(target: Target) -> bool:
    """Whether durabench runs both the target's client and its server."""
    return bool(target.mount and target.mount.access == "served")


def mount_faults_of(target: Target) -> tuple[Fault, ...]:
    """Return the faults that a target must also be put through, because it is a network mount."""
    if is_served(target):
        return MOUNT_FAULTS
    return (Fault.CLIENT_LOSS,) if target.asked and is_remote(target) and not target.image else ()


def recovers_alike(first: Target, second: Target) -> bool:
    """Whether two targets are one filesystem type, mounted so that a power cut treats them alike."""

    def traits(target: Target) -> tuple[str, bool, set[str]]:
        options = _options(target.filesystem, target.mount_options)
        changing = set(filter(_CHANGES_RECOVERY.fullmatch, options))
        changing |= options & _OPTIONS_WITHOUT_FLUSHES
        # Any option of a network client may change what it sends, and when.
        changing |= options if target.mount else set()
        return filesystem_type(target), target.journal is False, changing

    return traits(first) == traits(second)
