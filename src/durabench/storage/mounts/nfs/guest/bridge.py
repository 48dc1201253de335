"""Answers the host's FUSE requests, each by the same system call on the NFS mount.

The bridge must add nothing of its own: the host caches no file's name, attributes or data, and the guest
flushes only where the saver did. Requests are carried out one at a time and in order, so a file has
been released before the rename that followed its close. A lock that must wait is set aside meanwhile.
"""

from __future__ import annotations

import errno
import mmap
import os

from . import fuse
from .files import Files
from .locks import Locks
from .names import Names
from .nodes import Node, Nodes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_WANTED = fuse.POSIX_LOCKS | fuse.FLOCK_LOCKS | fuse.ATOMIC_O_TRUNC | fuse.BIG_WRITES
_WANTED |= fuse.MAX_PAGES | fuse.INIT_EXT | fuse.DIRECT_IO_ALLOW_MMAP
#: Releases are background requests. Any beyond this limit would be overtaken by later calls.
_BACKGROUND_REQUESTS = 4096
_HALF = 2**32


def _reply(request_id: int, error: int, body: bytes | memoryview = b"") -> list[bytes | memoryview]:
    return [fuse.OUT_HEADER.pack(fuse.OUT_HEADER.size + len(body), -error, request_id), body]


class Bridge:
    """A FUSE server for the directory ``root``."""

    def __init__(self, root: str) -> None:
        self._nodes = Nodes(os.fsencode(root))
        self._names = names = Names(self._nodes)
        self._locks = locks = Locks()
        self._files = files = Files(names, locks)
        #: The node and body of each request that waits for a lock, by its id, oldest first.
        self._waiting: dict[int, tuple[Node, memoryview]] = {}
        self._calls: dict[int, Callable[[Node, memoryview], bytes | memoryview]] = {
            fuse.LOOKUP: names.look_up,
            fuse.GETATTR: names.get_attributes,
            fuse.SETATTR: names.set_attributes,
            fuse.ACCESS: names.check_access,
            fuse.READLINK: names.read_link,
            fuse.SYMLINK: names.make_symlink,
            fuse.MKNOD: names.make_node,
            fuse.MKDIR: names.make_directory,
            fuse.LINK: names.link,
            fuse.UNLINK: self._remove,
            fuse.RMDIR: names.remove_directory,
            fuse.RENAME: self._rename,
            fuse.STATFS: names.describe_filesystem,
            fuse.OPEN: files.open,
            fuse.CREATE: files.create,
            fuse.READ: files.read,
            fuse.WRITE: files.write,
            fuse.FALLOCATE: files.allocate,
            fuse.FSYNC: files.fsync,
            fuse.FLUSH: files.close,
            fuse.RELEASE: files.release,
            fuse.OPENDIR: files.open_directory,
            fuse.READDIR: files.read_directory,
            fuse.FSYNCDIR: files.fsync,
            fuse.RELEASEDIR: files.release,
            fuse.GETLK: locks.test,
            fuse.SETLK: locks.take,
            fuse.SETLKW: locks.take,
        }

    def answer(self, request: memoryview) -> list[bytes | memoryview]:
        """Carry a request out. Return the parts of its reply, and of those to locks that it let through."""
        operation, request_id, number = fuse.IN_HEADER.unpack_from(request)
        body = request[fuse.IN_HEADER.size :]
        if operation == fuse.INIT:
            return _reply(request_id, 0, self._agree(body))
        if operation == fuse.INTERRUPT:
            (interrupted,) = fuse.NUMBER.unpack_from(body)
            return _reply(interrupted, errno.EINTR) if self._waiting.pop(interrupted, None) else []
        if operation == fuse.FORGET:
            self._nodes.forget(number, *fuse.NUMBER.unpack_from(body))
            return []
        if operation == fuse.BATCH_FORGET:
            for number, lookups in fuse.FORGET_ONE.iter_unpack(body[fuse.NUMBER.size :]):
                self._nodes.forget(number, lookups)
            return []
        if operation not in self._calls:
            return _reply(request_id, errno.ENOSYS)
        replies = self._carry_out(operation, request_id, self._nodes[number], body)
        return replies + self._retry_locks()

    def _carry_out(
        self, operation: int, request_id: int, node: Node, body: memoryview
    ) -> list[bytes | memoryview]:
        try:
            return _reply(request_id, 0, self._calls[operation](node, body))
        except OSError as error:
            if operation == fuse.SETLKW and error.errno == errno.EAGAIN:
                self._waiting[request_id] = node, memoryview(bytes(body))
                return []
            return _reply(request_id, error.errno or errno.EIO)

    def _retry_locks(self) -> list[bytes | memoryview]:
        """This is the server's only client, so a lock can be freed only by a request that came here."""
        replies = []
        while self._locks.changed:
            inode = self._locks.changed.pop()
            for request_id, (node, _) in list(self._waiting.items()):
                if node.inode == inode:
                    replies += self._carry_out(
                        fuse.SETLKW, request_id, *self._waiting.pop(request_id)
                    )
        return replies

    def _agree(self, body: memoryview) -> bytes:
        read_ahead_bytes, offered = fuse.INIT_IN.unpack_from(body)
        if offered & fuse.INIT_EXT:
            offered += fuse.INIT_IN_MORE.unpack_from(body)[0] * _HALF
        # Before Linux 6.6, a file that bypasses the host's cache cannot be mapped shared. There the
        # cache is used, but each write still goes straight through, and each open empties it.
        if offered & fuse.DIRECT_IO_ALLOW_MMAP:
            self._files.open_flags = fuse.DIRECT_IO
        upper, lower = divmod(offered & _WANTED, _HALF)
        background, time_unit_ns = (_BACKGROUND_REQUESTS, _BACKGROUND_REQUESTS), 1
        transfer = (fuse.TRANSFER_BYTES, time_unit_ns, fuse.TRANSFER_BYTES // mmap.PAGESIZE)
        return fuse.INIT_OUT.pack(
            *fuse.VERSION, read_ahead_bytes, lower, *background, *transfer, upper
        )

    def _remove(self, parent: Node, body: memoryview) -> bytes:
        self._files.close_lingering(parent.children.get(bytes(body[:-1])))
        return self._names.remove(parent, body)

    def _rename(self, parent: Node, body: memoryview) -> bytes:
        new_parent = self._nodes[fuse.NUMBER.unpack_from(body)[0]]
        new_name = bytes(body[fuse.NUMBER.size :]).split(b"\0")[1]
        self._files.close_lingering(new_parent.children.get(new_name))
        return self._names.rename(parent, body)
