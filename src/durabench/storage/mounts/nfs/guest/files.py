"""Carries out the requests about open files and directories. A FUSE handle is the guest's descriptor.

Each method takes the request's node and body, and returns the body of the reply.
"""

import ctypes
import fcntl
import mmap
import os
from struct import Struct

from . import fuse
from .locks import Locks
from .machine import LIBC, checked
from .names import Names
from .nodes import Node

#: The flags that ``fcntl`` can change on the host, where only the next read or write tells of it.
_CHANGEABLE = os.O_APPEND | 0o40000
_GETDENTS = 217
#: ``struct linux_dirent64``: the inode, the next entry's offset, this one's length, and the type.
_DIRECTORY_ENTRY = Struct("=QqHB")
_ALIGNMENT = 8
#: The host may offer a MiB for a listing, but each fresh page costs a guest a tenth of a millisecond.
_LISTING_BYTES = 8192


class Files:
    """The half of the bridge that works on descriptors."""

    def __init__(self, names: Names, locks: Locks) -> None:
        self._names, self._locks = names, locks
        #: What each OPEN tells the host's kernel.
        self.open_flags = 0
        self._buffer = memoryview(mmap.mmap(-1, fuse.TRANSFER_BYTES, mmap.MAP_PRIVATE))
        self._changeable_flags: dict[int, int] = {}
        #: The nodes that were written, and not flushed or closed since.
        self._dirty: set[Node] = set()
        #: Their descriptors that the host has released meanwhile.
        self._lingering: dict[int, Node] = {}

    def _opened(self, node: Node, descriptor: int, flags: int) -> bytes:
        node.descriptors.add(descriptor)
        self._changeable_flags[descriptor] = flags & _CHANGEABLE
        return fuse.OPEN_OUT.pack(descriptor, self.open_flags)

    def open(self, node: Node, body: memoryview) -> bytes:
        (flags,) = fuse.FLAGS_IN.unpack_from(body)
        return self._opened(node, os.open(node.path(), flags & ~os.O_NOFOLLOW), flags)

    def create(self, parent: Node, body: memoryview) -> bytes:
        flags, mode = fuse.CREATE_IN.unpack_from(body)
        name = bytes(body[fuse.CREATE_IN.size :]).partition(b"\0")[0]
        descriptor = os.open(parent.path(name), flags, mode)
        try:
            node, entry = self._names.entry(parent, name)
        except OSError:
            os.close(descriptor)
            raise
        return entry + self._opened(node, descriptor, flags)

    def _follow_flags(self, descriptor: int, flags: int) -> None:
        if self._changeable_flags[descriptor] != flags & _CHANGEABLE:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags & _CHANGEABLE)
            self._changeable_flags[descriptor] = flags & _CHANGEABLE

    def read(self, node: Node, body: memoryview) -> memoryview:
        descriptor, offset, length, flags = fuse.TRANSFER_IN.unpack_from(body)
        self._follow_flags(descriptor, flags)
        return self._buffer[: os.preadv(descriptor, [self._buffer[:length]], offset)]

    def write(self, node: Node, body: memoryview) -> bytes:
        descriptor, offset, length, flags = fuse.TRANSFER_IN.unpack_from(body)
        self._follow_flags(descriptor, flags)
        self._dirty.add(node)
        # O_SYNC includes the bit of O_DSYNC. One write can have either without its file having it.
        how = {os.O_SYNC: os.RWF_SYNC, os.O_DSYNC: os.RWF_DSYNC}.get(flags & os.O_SYNC, 0)
        data = body[fuse.TRANSFER_IN.size :][:length]
        return fuse.WRITE_OUT.pack(os.pwritev(descriptor, [data], offset, how))

    def allocate(self, node: Node, body: memoryview) -> bytes:
        descriptor, offset, length, mode = fuse.FALLOCATE_IN.unpack_from(body)
        checked(LIBC.fallocate(descriptor, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))
        return b""

    def fsync(self, node: Node, body: memoryview) -> bytes:
        descriptor, flags = fuse.FSYNC_IN.unpack_from(body)
        (os.fdatasync if flags & fuse.DATA_ONLY else os.fsync)(descriptor)
        self._written_back(node)
        return b""

    def close(self, node: Node, body: memoryview) -> bytes:
        """The host sends this for every close(2). On NFS each one writes back, even of a duplicate."""
        descriptor, owner = fuse.FLUSH_IN.unpack_from(body)
        try:
            os.close(os.dup(descriptor))
        finally:
            self._locks.drop_owner(node.inode, owner)
            if node in self._dirty and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
                self._written_back(node)
        return b""

    def release(self, node: Node, body: memoryview) -> bytes:
        """The host sends this once the file's last descriptor and mapping have gone."""
        (descriptor,) = fuse.NUMBER.unpack_from(body)
        # On NFS, unmapping writes nothing back unless it drops a lock. A close here always would.
        if node in self._dirty and not self._locks.has_any(descriptor):
            self._lingering[descriptor] = node
        else:
            self._forget(node, descriptor)
        return b""

    def close_lingering(self, node: Node | None) -> None:
        """Close what is open on a node only to keep its pages dirty."""
        for descriptor in [found for found, on in self._lingering.items() if on is node]:
            self._forget(self._lingering.pop(descriptor), descriptor)

    def _written_back(self, node: Node) -> None:
        self._dirty.discard(node)
        self.close_lingering(node)

    def _forget(self, node: Node, descriptor: int) -> None:
        node.descriptors.remove(descriptor)
        if not node.descriptors:
            self._dirty.discard(node)
        try:
            self._locks.drop_handle(node, descriptor)
        finally:
            os.close(descriptor)

    def open_directory(self, node: Node, body: memoryview) -> bytes:
        descriptor = os.open(node.path(), os.O_RDONLY | os.O_DIRECTORY)
        node.descriptors.add(descriptor)
        return fuse.OPEN_OUT.pack(descriptor, 0)

    def read_directory(self, node: Node, body: memoryview) -> bytes:
        descriptor, offset, room, _ = fuse.TRANSFER_IN.unpack_from(body)
        os.lseek(descriptor, offset, os.SEEK_SET)
        found = ctypes.create_string_buffer(_LISTING_BYTES)
        end = checked(LIBC.syscall(_GETDENTS, descriptor, found, _LISTING_BYTES))
        listing, reply, at = found.raw, b"", 0
        while at < end:
            inode, next_offset, length, kind = _DIRECTORY_ENTRY.unpack_from(listing, at)
            name = listing[at + _DIRECTORY_ENTRY.size : at + length].partition(b"\0")[0]
            entry = fuse.DIRECTORY_ENTRY.pack(inode, next_offset, len(name), kind) + name
            entry += bytes(-len(entry) % _ALIGNMENT)
            if len(reply) + len(entry) > room:
                break
            reply, at = reply + entry, at + length
        return reply
