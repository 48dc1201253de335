"""Reads the superblock of an ext4, from a disk or through the kernel that has it mounted."""

import errno
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from durabench.records.sizes import KIB
from durabench.storage.devices import device_name, opened_device
from durabench.storage.filesystems.row import CannotCopyError, query

HAS_JOURNAL = 0x4
_BIGALLOC, _EXT_ATTR = 0x200, 0x8

# The layout on the disk is that of the kernel's Documentation/filesystems/ext4/super.rst.
_SUPERBLOCK_OFFSET = 1024
#: s_log_block_size, s_log_cluster_size, s_magic, s_state, s_inode_size and the three feature words.
_ON_DISK = struct.Struct("<24xII24xHH28xH2xIII")
_MAGIC = 0xEF53
#: Sizes are stored as a power of two in KiB, and no cluster is larger than 1 GiB.
_LARGEST_SIZE_LOG = 20
_CLEANLY_UNMOUNTED = 0x1

# The requests and layouts are those of linux/ext4.h and linux/fiemap.h.
_GET_TUNE_SB_PARAM = 0x80E8662D
#: struct ext4_tune_sb_params: the three feature words.
_TUNE_PARAMETERS = struct.Struct("=64xIII156x")
_FS_IOC_FIEMAP = 0xC020660B
#: struct fiemap (fm_length, fm_flags, fm_extent_count) and one extent (fe_length, fe_flags).
_FIEMAP = struct.Struct("=8xQI4xI4x16xQ16xI12x")
_WHOLE_FILE, _MAP_ATTRIBUTES, _INSIDE_THE_INODE = 2**64 - 1, 0x2, 0x200
_SMALLEST_INODE_BYTES = 128
_STAT_BLOCK_BYTES = 512


@dataclass(frozen=True)
class Superblock:
    """The fields of an ext4 superblock that durabench uses."""

    #: The three words of feature flags.
    compat: int
    incompat: int
    ro_compat: int
    block_bytes: int
    #: The unit of allocation, which is larger than a block only with the bigalloc feature.
    cluster_bytes: int
    inode_bytes: int
    #: Whether it was unmounted with no errors. This has a meaning only without a journal.
    clean: bool = False


def read_superblock(device: int) -> Superblock | None:
    """Return the superblock of the disk that is open as ``device``, or ``None`` if it has none."""
    stored = os.pread(device, _ON_DISK.size, _SUPERBLOCK_OFFSET)
    if len(stored) < _ON_DISK.size:
        return None
    fields = _ON_DISK.unpack(stored)
    block_log, cluster_log, magic, state, inode_bytes, compat, incompat, ro_compat = fields
    if magic != _MAGIC or max(block_log, cluster_log) > _LARGEST_SIZE_LOG:
        return None
    return Superblock(
        compat,
        incompat,
        ro_compat,
        block_bytes=KIB << block_log,
        cluster_bytes=KIB << cluster_log,
        inode_bytes=inode_bytes,
        clean=state == _CLEANLY_UNMOUNTED,
    )


def mounted_superblock(scratch: Path) -> Superblock:
    """Return the superblock of the filesystem that holds ``scratch``, a folder of our own.

    Linux 6.18 and later report the features through an ioctl. On an older kernel they are read
    from the device, as dumpe2fs reads them, which takes root.
    """
    try:
        answer = query(scratch, _GET_TUNE_SB_PARAM, bytes(_TUNE_PARAMETERS.size))
    except OSError as error:
        if error.errno != errno.ENOTTY:
            raise
        with opened_device(scratch.stat().st_dev) as device:
            superblock = read_superblock(device)
        if superblock is None:
            raise CannotCopyError("has no ext4 superblock on its device") from None
        return superblock
    compat, incompat, ro_compat = _TUNE_PARAMETERS.unpack(answer)
    if not compat & _EXT_ATTR:
        # Measuring an inode sets an extended attribute, which would turn this feature on for good.
        raise CannotCopyError("lacks the ext_attr feature, so its inodes cannot be measured")
    # The ioctl leaves the sizes out, so they are measured on a new file.
    block_bytes, probe = os.statvfs(scratch).f_frsize, scratch / "probe"
    probe.touch()
    cluster_bytes = _cluster_bytes(probe, block_bytes) if ro_compat & _BIGALLOC else block_bytes
    inode_bytes = _inode_bytes(probe)
    probe.unlink()
    return Superblock(compat, incompat, ro_compat, block_bytes, cluster_bytes, inode_bytes)


def _cluster_bytes(probe: Path, block_bytes: int) -> int:
    """Return how much room an empty file gains when it is given one block."""
    with probe.open("r+b", buffering=0) as file:
        before = os.fstat(file.fileno()).st_blocks
        os.posix_fallocate(file.fileno(), 0, block_bytes)
        return (os.fstat(file.fileno()).st_blocks - before) * _STAT_BLOCK_BYTES


def _inode_bytes(probe: Path) -> int:
    """Return the size of an inode, from the room that it has for extended attributes.

    An inode's size is a power of two. Its fixed fields take a little more than the smallest size,
    and extended attributes get the rest.
    """
    os.setxattr(probe, "user.durabench", b"")
    request = _FIEMAP.pack(_WHOLE_FILE, _MAP_ATTRIBUTES, 1, 0, 0)
    *_, room_bytes, flags = _FIEMAP.unpack(query(probe, _FS_IOC_FIEMAP, request))
    if not flags & _INSIDE_THE_INODE:
        return _SMALLEST_INODE_BYTES
    return 1 << int(_SMALLEST_INODE_BYTES + room_bytes - 1).bit_length()


def has_journal(number: int) -> bool | None:
    """Return whether the ext4 driver keeps a journal on this device, or ``None`` if it does not say."""
    try:
        task = Path("/sys/fs/ext4", device_name(number), "journal_task").read_text()
    except OSError:
        return None
    return task.strip() != "<none>"
