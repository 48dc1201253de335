"""XFS, whose features are read with the geometry ioctl, as xfs_info reads them."""

import struct
from pathlib import Path

from durabench.storage.filesystems.row import (
    CannotCopyError,
    Features,
    Filesystem,
    commit_by_fsync,
    query,
    switches,
)

# The request, the layout and the flags are those of the kernel's fs/xfs/libxfs/xfs_fs.h.
_XFS_IOC_FSGEOMETRY = 0x8100587E
#: struct xfs_fsop_geom: blocksize, sectsize, inodesize, rtblocks, logstart, flags and dirblocksize.
_GEOMETRY = struct.Struct("=I16xII12xQ8xQ28xI8xI148x")

#: These change what a transaction logs, what recovery checks, or which calls a saver can use.
_COPIED = {
    "lazy-count": 1 << 14,
    "crc": 1 << 15,
    "finobt": 1 << 17,
    "sparse": 1 << 18,
    "rmapbt": 1 << 19,
    "reflink": 1 << 20,
    "exchange": 1 << 24,
    "parent": 1 << 25,
}
_LEFT_OUT = {
    # Every XFS that a supported kernel mounts has these, or gains them when it first needs them.
    "attr": 1 << 0,
    "nlink": 1 << 1,
    "ialign": 1 << 3,
    "extflg": 1 << 6,
    "dirv2": 1 << 7,
    "logv2": 1 << 8,
    "attr2": 1 << 10,
    # These widen a field or add a counter, in a record that is logged either way.
    "projid32": 1 << 11,
    "ftype": 1 << 16,
    "bigtime": 1 << 21,
    "inobtcount": 1 << 22,
    "nrext64": 1 << 23,
    # These concern accounting, the alignment to a RAID stripe, and how names are compared.
    "quota": 1 << 2,
    "metadir": 1 << 26,
    "dalign": 1 << 4,
    "ascii-ci": 1 << 12,
    # This follows from the sector size, which is copied.
    "sector": 1 << 9,
}
#: The option of mkfs.xfs, and the name under it, that set each feature.
_MKFS_SETTINGS = {
    "block_bytes": ("-b", "size"),
    "sector_bytes": ("-s", "size"),
    "inode_bytes": ("-i", "size"),
    "directory_block_bytes": ("-n", "size"),
    "lazy-count": ("-l", "lazy-count"),
    "crc": ("-m", "crc"),
    "finobt": ("-m", "finobt"),
    "sparse": ("-i", "sparse"),
    "rmapbt": ("-m", "rmapbt"),
    "reflink": ("-m", "reflink"),
    "exchange": ("-i", "exchange"),
    "parent": ("-n", "parent"),
}


def _read_features(scratch: Path) -> Features:
    geometry = _GEOMETRY.unpack(query(scratch, _XFS_IOC_FSGEOMETRY, bytes(_GEOMETRY.size)))
    block_bytes, sector_bytes, inode_bytes, realtime_blocks, log_start, flags, directory_bytes = (
        geometry
    )
    if not log_start:
        raise CannotCopyError("keeps its log on another device")
    if realtime_blocks:
        raise CannotCopyError("has a realtime device")
    return {
        "block_bytes": block_bytes,
        "sector_bytes": sector_bytes,
        "inode_bytes": inode_bytes,
        "directory_block_bytes": directory_bytes,
        **switches(flags, _COPIED, _LEFT_OUT),
    }


def _mkfs_arguments(features: Features) -> list[str]:
    arguments = []
    for name, value in features.items():
        option, setting = _MKFS_SETTINGS[name]
        arguments += [option, f"{setting}={int(value)}"]
    return arguments


XFS = Filesystem(
    mkfs="mkfs.xfs -qfK",
    package="xfsprogs",
    commit=commit_by_fsync,
    read_features=_read_features,
    mkfs_arguments=_mkfs_arguments,
    carried="wsync allocsize logbufs",
    # Two crash states of one recording have the same UUID, and may be mounted at the same time.
    own_options=("nouuid",),
    mounts_twins=True,
    plain_extents=True,
)
