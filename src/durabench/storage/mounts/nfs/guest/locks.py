"""Takes the host's locks on the NFS mount.

One guest process acts for all of the host's, so each owner of byte-range locks gets an open file of its
own, and its locks are that file's. No lock is waited for here: the bridge asks again after a change.
"""

import fcntl
import os
from struct import Struct

from . import fuse
from .nodes import Node

#: ``struct flock``: the type, the first byte, and the length, which is zero for "to the end".
_RANGE = Struct("=h6xqq8x")
_FLOCK_OPERATIONS = {
    fcntl.F_RDLCK: fcntl.LOCK_SH,
    fcntl.F_WRLCK: fcntl.LOCK_EX,
    fcntl.F_UNLCK: fcntl.LOCK_UN,
}


def _range(kind: int, first: int, last: int) -> bytes:
    return _RANGE.pack(kind, first, 0 if last == fuse.LAST_OFFSET else last - first + 1)


class Locks:
    """The locks of both kinds that are held through the bridge."""

    def __init__(self) -> None:
        #: By inode and owner: the descriptor that holds its locks, and the handle that it first used.
        self._owners: dict[tuple[int, int], tuple[int, int]] = {}
        #: The handles that have been given to ``flock``.
        self._flocked: set[int] = set()
        #: The inodes on which a lock that was refused may now be granted.
        self.changed: set[int] = set()

    def _descriptor(self, node: Node, owner: int, handle: int) -> int:
        if (node.inode, owner) not in self._owners:
            self._owners[node.inode, owner] = os.open(f"/proc/self/fd/{handle}", os.O_RDWR), handle
        return self._owners[node.inode, owner][0]

    def test(self, node: Node, body: memoryview) -> bytes:
        handle, owner, first, last, kind, _ = fuse.LOCK_IN.unpack_from(body)
        descriptor = self._descriptor(node, owner, handle)
        found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _range(kind, first, last))
        kind, first, length = _RANGE.unpack(found)
        return fuse.LOCK_OUT.pack(first, first + length - 1 if length else fuse.LAST_OFFSET, kind)

    def take(self, node: Node, body: memoryview) -> bytes:
        """Take, change or drop a lock. Raises ``BlockingIOError`` if another is in the way."""
        handle, owner, first, last, kind, flags = fuse.LOCK_IN.unpack_from(body)
        if flags & fuse.IS_FLOCK:
            fcntl.flock(handle, _FLOCK_OPERATIONS[kind] | fcntl.LOCK_NB)
            self._flocked.add(handle)
        else:
            descriptor = self._descriptor(node, owner, handle)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _range(kind, first, last))
        self.changed.add(node.inode)
        return b""

    def has_any(self, handle: int) -> bool:
        """Return whether any lock would go with this open file."""
        return handle in self._flocked or any(used == handle for _, used in self._owners.values())

    def drop_owner(self, inode: int, owner: int) -> None:
        """Drop an owner's byte-range locks, as any close of the file does."""
        if held := self._owners.pop((inode, owner), None):
            self.changed.add(inode)
            os.close(held[0])

    def drop_handle(self, node: Node, handle: int) -> None:
        """Drop the locks that belong to an open file, which is about to be closed."""
        if handle in self._flocked:
            self._flocked.remove(handle)
            self.changed.add(node.inode)
        for key in [key for key, (_, first_used) in self._owners.items() if first_used == handle]:
            self.drop_owner(*key)
