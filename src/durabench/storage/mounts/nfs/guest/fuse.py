"""The numbers and layouts of <linux/fuse.h> that the bridge uses. Fields that it ignores are padding."""

from struct import Struct

VERSION = (7, 39)
#: The most data that one read or write carries.
TRANSFER_BYTES = 2**20
ROOT_NODE = 1

LOOKUP, FORGET, GETATTR, SETATTR, READLINK, SYMLINK = 1, 2, 3, 4, 5, 6
MKNOD, MKDIR, UNLINK, RMDIR, RENAME, LINK, OPEN, READ, WRITE, STATFS, RELEASE = range(8, 19)
FSYNC, FLUSH, INIT, OPENDIR, READDIR, RELEASEDIR, FSYNCDIR = 20, 25, 26, 27, 28, 29, 30
GETLK, SETLK, SETLKW, ACCESS, CREATE, INTERRUPT = range(31, 37)
BATCH_FORGET, FALLOCATE = 42, 43

# What the two sides offer each other in INIT.
POSIX_LOCKS, ATOMIC_O_TRUNC, BIG_WRITES, FLOCK_LOCKS = 1 << 1, 1 << 3, 1 << 5, 1 << 10
MAX_PAGES, INIT_EXT, DIRECT_IO_ALLOW_MMAP = 1 << 22, 1 << 30, 1 << 36
# What SETATTR is to set.
SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME, SET_BY_HANDLE = (
    1 << n for n in range(7)
)
SET_ATIME_NOW, SET_MTIME_NOW = 1 << 7, 1 << 8
# One flag each of OPEN's reply, FSYNC and the requests about locks.
DIRECT_IO = DATA_ONLY = IS_FLOCK = 1
#: The last byte of a lock that reaches to the end of any file.
LAST_OFFSET = 2**63 - 1

#: Every request and reply starts with its length.
LENGTH = Struct("=I")
#: The operation, the request's id, and the node.
IN_HEADER = Struct("=4xIQQ16x")
#: The length, a negated errno, and the request's id.
OUT_HEADER = Struct("=IiQ")
#: A node, a handle, a request's id or a count, at the start of a request.
NUMBER = Struct("=Q")
#: The most read-ahead, and the lower half of the flags. With ``INIT_EXT`` the upper half follows.
INIT_IN, INIT_IN_MORE = Struct("=8xII"), Struct("=16xI")
#: The version, read-ahead, lower flags, two limits on background requests, the largest write, the
#: unit of time, the most pages in a request, and the upper flags.
INIT_OUT = Struct("=4I2H2IH2xI28x")
#: The inode, size, blocks, three times in seconds and in nanoseconds, mode, links, owner, group,
#: device and block size.
ATTRIBUTES = Struct("=3Q3q9I4x")
#: These precede the attributes, which their padding forbids the host to cache. The first has the
#: node, and for how many seconds the host may remember its name.
ENTRY_OUT, ATTR_OUT = Struct("=Q8xQ16x"), Struct("=16x")
#: What to set, the handle, size, two times in seconds and in nanoseconds, mode, owner and group.
SETATTR_IN = Struct("=I4xQQ8xqq8xII4xI4xII4x")
#: The mode, and for MKNOD the device.
MKNOD_IN, MKDIR_IN = Struct("=II8x"), Struct("=I4x")
#: The flags of open(2), or the mode of access(2). CREATE has the flags and the mode.
FLAGS_IN, CREATE_IN = Struct("=I4x"), Struct("=II8x")
#: The handle, and ``DIRECT_IO``.
OPEN_OUT = Struct("=QI4x")
#: The handle, offset, length, and the open file's flags.
TRANSFER_IN = Struct("=QQI12xI4x")
WRITE_OUT = Struct("=I4x")
#: The handle, and ``DATA_ONLY``.
FSYNC_IN = Struct("=QI4x")
#: The handle, and the owner of locks who closes it.
FLUSH_IN = Struct("=Q8xQ")
#: The handle, offset, length and mode.
FALLOCATE_IN = Struct("=QqqI4x")
#: The handle, owner, first and last byte, type, and ``IS_FLOCK``. The reply has the three between.
LOCK_IN, LOCK_OUT = Struct("=4QI4xI4x"), Struct("=QQI4x")
#: Blocks in all, free and available, files in all and free, block size, longest name, fragment size.
STATFS_OUT = Struct("=5Q3I28x")
#: The inode, the next entry's offset, the name's length and the type. The name is padded to 8 bytes.
DIRECTORY_ENTRY = Struct("=QQII")
#: BATCH_FORGET has a count of these after 8 bytes: a node, and how many look-ups of it to forget.
FORGET_ONE = Struct("=QQ")
