"""ext4, with a journal or without one."""

import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path

from durabench.records.sizes import KIB
from durabench.storage.devices import device_name, opened_device
from durabench.storage.filesystems.e2fsck import PACKAGE, repair_if_unjournalled
from durabench.storage.filesystems.ext4_journal import redundant_writes
from durabench.storage.filesystems.ext4_superblock import (
    HAS_JOURNAL,
    has_journal,
    mounted_superblock,
)
from durabench.storage.filesystems.row import (
    CannotCopyError,
    Features,
    Filesystem,
    commit_by_fsync,
    switch_arguments,
    switches,
)

# The flags are those of the kernel's fs/ext4/ext4.h, under the names that mke2fs gives them.
# The copied features decide how changes are logged, which blocks a save must write, which of them
# share a block, and what damage the kernel or e2fsck can detect.
_COMPAT = {
    "has_journal": HAS_JOURNAL,
    "dir_index": 0x20,
    "fast_commit": 0x400,
    "orphan_file": 0x1000,
}
_INCOMPAT = {
    "filetype": 0x2,
    "extent": 0x40,
    "64bit": 0x80,
    "flex_bg": 0x200,
    "inline_data": 0x8000,
}
_RO_COMPAT = {"uninit_bg": 0x10, "bigalloc": 0x200, "metadata_csum": 0x400}

# The features that are left out fall into five groups:
# - They place backups and room to grow, which a save never writes (resize_inode, sparse_super,
#   sparse_super2, meta_bg).
# - They raise a limit or widen a field (ext_attr, ea_inode, large_dir, large_file, huge_file,
#   dir_nlink, extra_isize, metadata_csum_seed).
# - They only permit something that a file or directory must ask for (encrypt, casefold, verity,
#   stable_inodes). An encrypted directory is refused by its attribute.
# - They count usage, or guard against a second host (quota, project, mmp). With mmp, each mount of
#   a crash state would also wait for several seconds.
# - They only say that the filesystem is mounted (needs_recovery, orphan_present).
_COMPAT_LEFT_OUT = {
    "ext_attr": 0x8,
    "resize_inode": 0x10,
    "sparse_super2": 0x200,
    "stable_inodes": 0x800,
}
_INCOMPAT_LEFT_OUT = {
    "needs_recovery": 0x4,
    "meta_bg": 0x10,
    "mmp": 0x100,
    "ea_inode": 0x400,
    "metadata_csum_seed": 0x2000,
    "large_dir": 0x4000,
    "encrypt": 0x10000,
    "casefold": 0x20000,
}
_RO_COMPAT_LEFT_OUT = {
    "sparse_super": 0x1,
    "large_file": 0x2,
    "huge_file": 0x8,
    "dir_nlink": 0x20,
    "extra_isize": 0x40,
    "quota": 0x100,
    "project": 0x2000,
    "verity": 0x8000,
    "orphan_present": 0x10000,
}
#: These flags can stay set after the journal is removed, but then have no effect.
_NEED_A_JOURNAL = ("fast_commit", "orphan_file")

#: What mke2fs chooses for a real disk. It would choose less for a small image.
_USUAL_BLOCK_BYTES, _USUAL_INODE_BYTES = 4 * KIB, 256
#: e2fsck may have to read every inode of each crash state, so an image that it checks has few.
_INODES_WITHOUT_A_JOURNAL = 16384

#: The options that a new ext4 has without being asked.
_DEFAULT_OPTIONS = {
    "auto_da_alloc",
    "barrier",
    "commit=5",
    "data=ordered",
    "data_err=ignore",
    "delalloc",
    "errors=continue",
    "nodiscard",
}
_JOURNAL_DATA_FL = 0x4000
#: EXT4_IOC_CHECKPOINT of linux/ext4.h, and its argument with no flags.
_CHECKPOINT, _NO_FLAGS = 0x4004662B, struct.pack("=I", 0)
_JOURNALS = Path("/proc/fs/jbd2")


def _commit(neighbour: int) -> None:
    """Commit the journal or, if there is none, write out the metadata that is waiting.

    Without a journal, metadata waits in the device's own cache, which the kernel writes back on a
    timer and apart from any file's data. Flushing the device does the same. The neighbour is not
    written then, because it could be given a block that the subject has freed only in memory.
    """
    number = os.fstat(neighbour).st_dev
    if has_journal(number) is False:
        with opened_device(number) as device:
            os.fsync(device)
    else:
        commit_by_fsync(neighbour)


def _empty_journal(neighbour: int) -> None:
    """The request is refused before Linux 5.13, and where there is no journal."""
    with suppress(OSError):
        fcntl.ioctl(neighbour, _CHECKPOINT, _NO_FLAGS)


def _read_features(scratch: Path) -> Features:
    superblock = mounted_superblock(scratch)
    on = {
        **switches(superblock.compat, _COMPAT, _COMPAT_LEFT_OUT),
        **switches(superblock.incompat, _INCOMPAT, _INCOMPAT_LEFT_OUT),
        **switches(superblock.ro_compat, _RO_COMPAT, _RO_COMPAT_LEFT_OUT),
    }
    if not on["has_journal"]:
        on |= dict.fromkeys(_NEED_A_JOURNAL, False)
    elif _journal_is_external(scratch):
        raise CannotCopyError("keeps its journal on another device")
    sizes = {"block_bytes": superblock.block_bytes, "inode_bytes": superblock.inode_bytes}
    if on["bigalloc"]:
        sizes["cluster_bytes"] = superblock.cluster_bytes
    return {**sizes, **on}


def _journal_is_external(directory: Path) -> bool:
    """The kernel names an internal journal after its filesystem's device and its inode number."""
    return not any(_JOURNALS.glob(f"{device_name(directory.stat().st_dev)}-*"))


def _mkfs_arguments(features: Features) -> list[str]:
    arguments = [
        *("-b", str(features.get("block_bytes", _USUAL_BLOCK_BYTES))),
        *("-I", str(features.get("inode_bytes", _USUAL_INODE_BYTES))),
        *switch_arguments(features),
    ]
    if "cluster_bytes" in features:
        arguments += ["-C", str(features["cluster_bytes"])]
    if features.get("has_journal") is False:
        arguments += ["-N", str(_INODES_WITHOUT_A_JOURNAL)]
    return arguments


def _unlisted_options(directory: Path) -> list[str]:
    """Return the options in effect. The mount table omits those that tune2fs made the default."""
    listing = Path("/proc/fs/ext4", device_name(directory.stat().st_dev), "options")
    return [option for option in listing.read_text().split() if option not in _DEFAULT_OPTIONS]


EXT4 = Filesystem(
    # Lazy initialisation would write to the disk during a trial.
    mkfs="mkfs.ext4 -qF -E nodiscard,lazy_itable_init=0,lazy_journal_init=0",
    package=PACKAGE,
    commit=_commit,
    empty_journal=_empty_journal,
    read_features=_read_features,
    mkfs_arguments=_mkfs_arguments,
    carried="data barrier nobarrier commit delalloc nodelalloc auto_da_alloc noauto_da_alloc data_err "
    "dioread_lock dioread_nolock nodioread_nolock journal_checksum journal_async_commit errors",
    unlisted_options=_unlisted_options,
    attribute_options={_JOURNAL_DATA_FL: "data=journal"},
    check_at_boot=repair_if_unjournalled,
    redundant_writes=redundant_writes,
    plain_extents=True,
    mounts_twins=True,
    # This overrides the superblock, which mke2fs.conf or a recording could have set to panic.
    own_options=("errors=continue",),
)
