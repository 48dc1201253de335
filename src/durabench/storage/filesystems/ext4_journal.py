"""Finds the disk writes that make no difference to what ext4 recovers from its journal.

There are two kinds. The body of a transaction counts for nothing until its commit block arrives. And
once it has arrived, recovery copies each logged block to its home, so it does not matter whether the
kernel had already done that.

Only the usual format is read, which has blocks of 4 KiB and version 3 checksums. A write that is not
recognised is taken to matter. The layouts are those of the kernel's include/linux/jbd2.h.
"""

import struct
from collections.abc import Iterator, Sequence

from durabench.storage.filesystems.row import DiskWrite

_BLOCK_BYTES, _SMALLEST_BLOCK_BYTES = 4096, 1024
#: Each of the journal's own blocks begins with this number, its type and its transaction's number.
_HEADER, _MAGIC = struct.Struct(">III"), 0xC03B3998
_DESCRIPTOR, _COMMIT, _REVOKE = 1, 2, 5
#: A descriptor has a tag for each logged block that follows it: its home, in two halves, and flags.
_TAG = struct.Struct(">III4x")
_SAME_UUID, _LAST_TAG, _UUID_BYTES = 2, 8, 16

#: Gives the contents of logged blocks by the offsets of their homes.
_Logged = dict[int, bytes]


def redundant_writes(epochs: Sequence[Sequence[DiskWrite]]) -> Iterator[DiskWrite]:
    committed: _Logged = {}
    pending: dict[int, _Logged] = {}
    for writes in epochs:
        bodies, commits, tail_moved = [], [], False
        for write in writes:
            for offset, kind, transaction in _journal_blocks(write):
                if kind == _COMMIT:
                    commits.append(transaction)
                elif kind not in (_DESCRIPTOR, _REVOKE):
                    # The journal's superblock says where recovery starts.
                    tail_moved = True
                elif not offset:
                    bodies.append(write)
                if kind == _DESCRIPTOR:
                    pending.setdefault(transaction, {}).update(_logged_after(write, offset))
        if tail_moved:
            committed.clear()
            continue
        if not commits:
            yield from bodies
        yield from (write for write in writes if _goes_home(write, committed))
        for transaction in commits:
            committed |= pending.pop(transaction, {})


def _journal_blocks(write: DiskWrite) -> Iterator[tuple[int, int, int]]:
    """Yield the offset, type and transaction of the journal's own blocks, if the write begins with one.

    A commit block can also come at the end of a long transaction's later write, but only with
    ``journal_async_commit``. So the last block of every write is looked at too.
    """
    offsets = range(0, write.size_bytes, _SMALLEST_BLOCK_BYTES)
    first_is_own = bool(offsets) and _header(write, 0)[0] == _MAGIC
    for offset in offsets if first_is_own else offsets[-_BLOCK_BYTES // _SMALLEST_BLOCK_BYTES :]:
        magic, kind, transaction = _header(write, offset)
        if magic == _MAGIC:
            yield offset, kind, transaction


def _header(write: DiskWrite, offset: int) -> tuple[int, int, int]:
    return _HEADER.unpack(write.read(offset, _HEADER.size))


def _logged_after(write: DiskWrite, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yield the home and the contents of each block that follows a descriptor in the same write."""
    descriptor, at = write.read(offset, _BLOCK_BYTES), _HEADER.size
    for block in range(offset + _BLOCK_BYTES, write.size_bytes, _BLOCK_BYTES):
        if at + _TAG.size > len(descriptor):
            return
        low, flags, high = _TAG.unpack_from(descriptor, at)
        yield (high << 32 | low) * _BLOCK_BYTES, write.read(block, _BLOCK_BYTES)
        if flags & _LAST_TAG:
            return
        at += _TAG.size if flags & _SAME_UUID else _TAG.size + _UUID_BYTES


def _goes_home(write: DiskWrite, committed: _Logged) -> bool:
    """Whether the write only puts committed blocks in their homes."""
    return all(
        write.start + offset in committed
        and committed[write.start + offset] == write.read(offset, _BLOCK_BYTES)
        for offset in range(0, write.size_bytes, _BLOCK_BYTES)
    )
