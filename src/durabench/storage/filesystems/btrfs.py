"""btrfs, whose features are read with three ioctls that any user may make."""

import fcntl
import struct
from pathlib import Path

from durabench.records.sizes import MIB
from durabench.storage.filesystems.btrfs_trees import redundant_writes
from durabench.storage.filesystems.row import (
    CannotCopyError,
    Features,
    Filesystem,
    query,
    switch_arguments,
    switches,
)

# The requests, layouts and flags are those of linux/btrfs.h, linux/btrfs_tree.h and linux/fs.h.
_START_SYNC, _WAIT_SYNC = 0x80089418, 0x40089416
_FS_INFO, _GET_FEATURES, _SPACE_INFO = 0x8400941F, 0x80189439, 0xC0109414
_TRANSACTION_ID = struct.Struct("=Q")
#: struct btrfs_ioctl_fs_info_args: num_devices, nodesize, sectorsize, csum_type and flags.
_INFO = struct.Struct("=8xQ16xII4xH2xQ968x")
_WITH_CHECKSUM_TYPE = 1
_CHECKSUMS = dict(enumerate(("crc32c", "xxhash", "sha256", "blake2")))
#: struct btrfs_ioctl_feature_flags: incompat_flags. The other two words name only indexes of free
#: space and of block groups, and fs-verity. None of those changes what happens to a new file.
_FLAGS = struct.Struct("=16xQ")
#: struct btrfs_ioctl_space_args (space_slots, total_spaces), and the flags of each entry after it.
_SPACES, _SPACE = struct.Struct("=QQ"), struct.Struct("=Q16x")
#: There is an entry for each kind of block group under each profile, which is fewer than this.
_SPACE_SLOTS = 40
_DATA, _METADATA, _DUP = 1 << 0, 1 << 2, 1 << 5
_COMPRESS_FL, _NO_COMPRESS_FL, _NO_COW_FL = 0x4, 0x400, 0x800000

#: These change which items a transaction or the fsync log holds, or where the blocks go.
_COPIED = {"mixed-bg": 1 << 2, "extref": 1 << 6, "skinny-metadata": 1 << 8, "no-holes": 1 << 9}
_LEFT_OUT = {
    # Every btrfs has the first, and the second follows from the node size, which is copied.
    "mixed-backref": 1 << 0,
    "big-metadata": 1 << 5,
    # These only record that something was once used. The options and profiles say what is in use.
    "default-subvol": 1 << 1,
    "compress-lzo": 1 << 3,
    "compress-zstd": 1 << 4,
    "raid56": 1 << 7,
    "raid1c34": 1 << 11,
    # These concern the filesystem's name, and accounting.
    "metadata-uuid": 1 << 10,
    "simple-quota": 1 << 16,
}
_MKFS_OPTIONS = {
    "sector_bytes": "--sectorsize",
    "node_bytes": "--nodesize",
    "checksum": "--csum",
    "data_profile": "--data",
    "metadata_profile": "--metadata",
}


def _commit(neighbour: int) -> None:
    """Commit the open transaction. An fsync would not: it writes only a log of its own file."""
    transaction = fcntl.ioctl(neighbour, _START_SYNC, bytes(_TRANSACTION_ID.size))
    fcntl.ioctl(neighbour, _WAIT_SYNC, transaction)


def _read_features(scratch: Path) -> Features:
    info = query(scratch, _FS_INFO, _INFO.pack(0, 0, 0, 0, _WITH_CHECKSUM_TYPE))
    devices, node_bytes, sector_bytes, checksum, _ = _INFO.unpack(info)
    if devices > 1:
        raise CannotCopyError(f"spans {devices} devices")
    if checksum not in _CHECKSUMS:
        raise CannotCopyError(f"has a checksum that durabench does not know (type {checksum})")
    (flags,) = _FLAGS.unpack(query(scratch, _GET_FEATURES, bytes(_FLAGS.size)))
    groups = _block_group_flags(scratch)
    return {
        "sector_bytes": sector_bytes,
        "node_bytes": node_bytes,
        "checksum": _CHECKSUMS[checksum],
        "data_profile": _profile(groups, _DATA),
        "metadata_profile": _profile(groups, _METADATA),
        **switches(flags, _COPIED, _LEFT_OUT),
    }


def _block_group_flags(scratch: Path) -> list[int]:
    request = _SPACES.pack(_SPACE_SLOTS, 0) + bytes(_SPACE_SLOTS * _SPACE.size)
    answer = query(scratch, _SPACE_INFO, request)
    _, count = _SPACES.unpack_from(answer)
    entries = answer[_SPACES.size :][: count * _SPACE.size]
    return [flags for (flags,) in _SPACE.iter_unpack(entries)]


def _profile(groups: list[int], kind: int) -> str:
    """Return how many copies one device keeps. New blocks get two if any block group has two."""
    return "dup" if any(flags & kind and flags & _DUP for flags in groups) else "single"


def _mkfs_arguments(features: Features) -> list[str]:
    arguments = switch_arguments(features)
    if features.get("mixed-bg"):
        # Under -O alone, some versions set the flag but still make separate block groups.
        arguments.append("--mixed")
    for name, option in _MKFS_OPTIONS.items():
        if name in features:
            arguments += [option, str(features[name])]
    return arguments


BTRFS = Filesystem(
    mkfs="mkfs.btrfs -qfK",
    package="btrfs-progs",
    commit=_commit,
    read_features=_read_features,
    mkfs_arguments=_mkfs_arguments,
    carried="barrier nobarrier commit compress compress-force nodatacow nodatasum flushoncommit "
    "notreelog autodefrag max_inline",
    # mkfs.btrfs looks up the file behind every mounted loop device, and gives up if another program
    # detaches one meanwhile.
    passing_complaints=("cannot check mount status",),
    attribute_options={
        _COMPRESS_FL: "compress",
        _NO_COMPRESS_FL: "compress=no",
        _NO_COW_FL: "nodatacow",
    },
    redundant_writes=redundant_writes,
    overhead_bytes=1024 * MIB,
)
