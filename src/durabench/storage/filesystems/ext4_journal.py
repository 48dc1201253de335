"""Finds the disk writes that make no difference to what ext4 recovers from its journal.

There are three kinds. The body of a transaction counts for nothing until its commit block arrives. Once
that has arrived, recovery copies each logged block to its home, so it does not matter whether the kernel
had already done that. And once they are all at home and flushed, it does not matter whether the journal's
superblock has let the transaction go.

Only the usual format is read, which has blocks of 4 KiB and version 3 checksums. A write that is not
recognised is taken to matter. The layouts are those of the kernel's include/linux/jbd2.h.
"""

import struct
from collections.abc import Iterator, Sequence

from durabench.storage.filesystems.row import DiskWrite

_BLOCK_BYTES, _SMALLEST_BLOCK_BYTES = 4096, 1024
#: Each of the journal's own blocks begins with this number, its type and its transaction's number.
_HEADER, _MAGIC = struct.Struct(">III"), 0xC03B3998
_DESCRIPTOR, _COMMIT, _SUPERBLOCK = 1, 2, 4
#: A descriptor has a tag for each logged block that follows it: its home, in two halves, and flags.
_TAG = struct.Struct(">III4x")
_SAME_UUID, _LAST_TAG, _UUID_BYTES = 2, 8, 16
#: The journal's superblock gives the first transaction to recover, and its place or else zero.
_TAIL = struct.Struct(">24xII")

#: Gives the contents of logged blocks by the offsets of their homes.
_Logged = dict[int, bytes]


def redundant_writes(epochs: Sequence[Sequence[DiskWrite]]) -> Iterator[DiskWrite]:
    pending: dict[int, _Logged] = {}
    #: The transactions that recovery would replay, the oldest first.
    committed: dict[int, _Logged] = {}
    for writes in epochs:
        in_journal, commits = [], []
        for write in writes:
            for offset, kind, transaction in _journal_blocks(write):
                if not offset:
                    in_journal.append(write)
                if kind == _COMMIT:
                    commits.append(transaction)
                elif kind == _DESCRIPTOR:
                    pending.setdefault(transaction, {}).update(_logged_after(write, offset))
                elif kind == _SUPERBLOCK:
                    first, place = _TAIL.unpack(write.read(offset, _TAIL.size))
                    committed = {
                        n: blocks for n, blocks in committed.items() if place and n >= first
                    }
        if not commits:
            yield from in_journal
        yield from (write for write in writes if _goes_home(write, committed))
        committed |= {transaction: pending.pop(transaction, {}) for transaction in commits}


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


def _goes_home(write: DiskWrite, committed: dict[int, _Logged]) -> bool:
    """Whether the write only puts in their homes the blocks that recovery would put there."""
    for offset in range(0, write.size_bytes, _BLOCK_BYTES):
        home = write.start + offset
        copies = (logged[home] for logged in reversed(committed.values()) if home in logged)
        if next(copies, None) != write.read(offset, _BLOCK_BYTES):
            return False
    return True
