"""Carries out the requests about names and attributes.

Each method takes the request's node and body, and returns the body of the reply.
"""

import ctypes
import errno
import os
import stat
from struct import Struct

from . import fuse
from .machine import LIBC, checked
from .nodes import Node, Nodes

_AT_FDCWD, _NO_FOLLOW = -100, 0x100
_STATX = 332
_ALL_FIELDS, _MTIME_AND_CTIME = 0x7FF, 0x40 | 0x80
#: ``struct statx``: the block size, links, owner, group, mode, inode, size, blocks, and the times of
#: the last access, change and modification.
_STATUS = Struct("=4xI8x3IH2x3Q8xqI4x16xqI4xqI4x128x")
_TIME_NOW, _TIME_OMIT = 2**30 - 1, 2**30 - 2
#: The host may remember a directory's name, which spares it a request for each part of every path.
#: That hides nothing: every change goes through the host, and its mount dies with the client.
_DIRECTORY_REMEMBERED_S = 3600
_TWO_TIMES = Struct("=4q")


def _split(body: memoryview) -> list[bytes]:
    """Return the names that a request ends with."""
    return bytes(body).split(b"\0")[:-1]


def _status(path: bytes, follow: bool, with_times: bool) -> tuple[int, int, bytes]:
    """Return a file's inode number, its mode, and all its attributes as FUSE wants them.

    NFS writes a file's dirty pages back when it is asked for the times. The host's kernel and durabench
    both ask when the saver did not, so without ``with_times`` the cached times must do.
    """
    fields = _ALL_FIELDS if with_times else _ALL_FIELDS & ~_MTIME_AND_CTIME
    found = ctypes.create_string_buffer(_STATUS.size)
    checked(LIBC.syscall(_STATX, _AT_FDCWD, path, 0 if follow else _NO_FOLLOW, fields, found))
    block_bytes, links, owner, group, mode, inode, size, blocks, *times = _STATUS.unpack(found)
    access_s, access_ns, change_s, change_ns, modify_s, modify_ns = times
    times = [access_s, modify_s, change_s, access_ns, modify_ns, change_ns]
    rest = (mode, links, owner, group, 0, block_bytes)
    return inode, mode, fuse.ATTRIBUTES.pack(inode, size, blocks, *times, *rest)


def _time(wanted: int, now: int, seconds: int, nanoseconds: int) -> tuple[int, int]:
    if not wanted:
        return 0, _TIME_OMIT
    return (0, _TIME_NOW) if now else (seconds, nanoseconds)


class Names:
    """The half of the bridge that needs no open file."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes

    def entry(self, parent: Node, name: bytes) -> tuple[Node, bytes]:
        """Look a name up. Return its node, and the reply that tells the host of it."""
        inode, mode, attributes = _status(parent.path(name), follow=False, with_times=False)
        node = self._nodes.look_up(parent, name)
        node.inode, node.is_symlink = inode, stat.S_ISLNK(mode)
        remembered_s = _DIRECTORY_REMEMBERED_S if stat.S_ISDIR(mode) else 0
        return node, fuse.ENTRY_OUT.pack(node.number, remembered_s) + attributes

    def look_up(self, parent: Node, body: memoryview) -> bytes:
        return self.entry(parent, *_split(body))[1]

    def get_attributes(self, node: Node, body: memoryview) -> bytes:
        follow = not node.is_symlink
        _, mode, attributes = _status(node.path(), follow, with_times=False)
        if stat.S_ISDIR(mode):
            _, _, attributes = _status(node.path(), follow, with_times=True)
        return fuse.ATTR_OUT.pack() + attributes

    def set_attributes(self, node: Node, body: memoryview) -> bytes:
        wanted, handle, size, *times, mode, owner, group = fuse.SETATTR_IN.unpack_from(body)
        access_s, modify_s, access_ns, modify_ns = times
        path, follow = node.path(), not node.is_symlink
        if wanted & (fuse.SET_UID | fuse.SET_GID):
            owner, group = (
                owner if wanted & fuse.SET_UID else -1,
                group if wanted & fuse.SET_GID else -1,
            )
            os.chown(path, owner, group, follow_symlinks=follow)
        if wanted & fuse.SET_MODE:
            os.chmod(path, stat.S_IMODE(mode))
        if wanted & fuse.SET_SIZE:
            os.truncate(handle if wanted & fuse.SET_BY_HANDLE else path, size)
        elif wanted & (fuse.SET_ATIME | fuse.SET_MTIME):
            both = _TWO_TIMES.pack(
                *_time(wanted & fuse.SET_ATIME, wanted & fuse.SET_ATIME_NOW, access_s, access_ns),
                *_time(wanted & fuse.SET_MTIME, wanted & fuse.SET_MTIME_NOW, modify_s, modify_ns),
            )
            checked(LIBC.utimensat(_AT_FDCWD, path, both, 0 if follow else _NO_FOLLOW))
        return self.get_attributes(node, body)

    def check_access(self, node: Node, body: memoryview) -> bytes:
        if not os.access(node.path(), *fuse.FLAGS_IN.unpack_from(body)):
            raise OSError(errno.EACCES, "Access is refused")
        return b""

    def read_link(self, node: Node, body: memoryview) -> bytes:
        return os.readlink(node.path())

    def make_symlink(self, parent: Node, body: memoryview) -> bytes:
        name, target = _split(body)
        os.symlink(target, parent.path(name))
        return self.entry(parent, name)[1]

    def make_node(self, parent: Node, body: memoryview) -> bytes:
        (name,) = _split(body[fuse.MKNOD_IN.size :])
        os.mknod(parent.path(name), *fuse.MKNOD_IN.unpack_from(body))
        return self.entry(parent, name)[1]

    def make_directory(self, parent: Node, body: memoryview) -> bytes:
        (name,) = _split(body[fuse.MKDIR_IN.size :])
        os.mkdir(parent.path(name), *fuse.MKDIR_IN.unpack_from(body))
        return self.entry(parent, name)[1]

    def link(self, parent: Node, body: memoryview) -> bytes:
        source = self._nodes[fuse.NUMBER.unpack_from(body)[0]]
        (name,) = _split(body[fuse.NUMBER.size :])
        os.link(source.path(), parent.path(name), follow_symlinks=not source.is_symlink)
        return self.entry(parent, name)[1]

    def remove(self, parent: Node, body: memoryview) -> bytes:
        (name,) = _split(body)
        os.unlink(parent.path(name))
        parent.children[name].detach()
        return b""

    def remove_directory(self, parent: Node, body: memoryview) -> bytes:
        (name,) = _split(body)
        os.rmdir(parent.path(name))
        parent.children[name].detach()
        return b""

    def rename(self, parent: Node, body: memoryview) -> bytes:
        new_parent = self._nodes[fuse.NUMBER.unpack_from(body)[0]]
        name, new_name = _split(body[fuse.NUMBER.size :])
        os.rename(parent.path(name), new_parent.path(new_name))
        parent.children[name].attach(new_parent, new_name)
        return b""

    def describe_filesystem(self, node: Node, body: memoryview) -> bytes:
        found = os.statvfs(self._nodes[fuse.ROOT_NODE].path())
        blocks = (found.f_blocks, found.f_bfree, found.f_bavail)
        sizes = (found.f_bsize, found.f_namemax, found.f_frsize)
        return fuse.STATFS_OUT.pack(*blocks, found.f_files, found.f_ffree, *sizes)
