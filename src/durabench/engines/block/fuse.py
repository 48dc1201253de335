"""A FUSE server for a single file, which is all that a loop device needs behind it.

The loop device turns each request to the disk into a read, write, fallocate or fsync of this file, so
the server sees them all. It speaks the kernel's protocol directly, which takes a dozen requests and no
libfuse. A library's main loop would also not let one thread answer both the kernel and the engine.
"""

import errno
import mmap
import os
import stat
import struct
from typing import Protocol

from durabench.records.sizes import MIB

MOUNT_OPTIONS = (f"rootmode={stat.S_IFREG:o}", "user_id=0", "group_id=0")
#: The most data that one read or write carries.
REQUEST_BYTES = MIB

# The numbers and layouts below are those of <linux/fuse.h>.
_GETATTR, _OPEN, _READ, _WRITE, _STATFS, _RELEASE, _FSYNC = 3, 14, 15, 16, 17, 18, 20
_INIT, _DESTROY, _FALLOCATE = 26, 38, 43
_FORGET, _INTERRUPT, _BATCH_FORGET = 2, 36, 42
_UNANSWERED = {_FORGET, _INTERRUPT, _BATCH_FORGET}
_VERSION = (7, 28)
_BIG_WRITES, _MAX_PAGES, _DIRECT_IO = 1 << 5, 1 << 22, 1
_PUNCH_HOLE, _ZERO_RANGE = 0x02, 0x10
_HEADER_ROOM_BYTES = 4096
_BLOCK_BYTES = 4096
_MOST_NAME_BYTES = 255
#: The file's size never changes, so the kernel may cache its attributes for a day.
_ATTRIBUTES_VALID_S = 86400

#: ``fuse_in_header``: the length, the operation, and the request's id.
_HEADER = struct.Struct("=IIQ24x")
#: ``fuse_out_header``: the length, a negated errno, and the request's id.
_REPLY = struct.Struct("=IiQ")
#: ``fuse_read_in`` and ``fuse_write_in``: the offset and the length.
_TRANSFER = struct.Struct("=8xQI20x")
#: ``fuse_fallocate_in``: the offset, the length, and the mode.
_RANGE = struct.Struct("=8xQQI")


class File(Protocol):
    """The storage behind the served file."""

    size_bytes: int

    def read(self, offset: int, into: memoryview) -> None: ...

    def write(self, offset: int, data: memoryview) -> None: ...

    def zero(self, offset: int, length: int) -> None: ...

    def flush(self) -> None: ...


class Connection:
    """An open ``/dev/fuse``, whose requests are answered from a ``File``."""

    def __init__(self, descriptor: int, file: File, flushes: bool) -> None:
        """Without ``flushes`` the first one is refused as unsupported, and the kernel sends no more."""
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._file, self._flushes = file, flushes
        self._request = memoryview(mmap.mmap(-1, REQUEST_BYTES + _HEADER_ROOM_BYTES))
        self._reply = memoryview(mmap.mmap(-1, REQUEST_BYTES))

    def serve_one(self) -> None:
        """Answer a request, if one is waiting. Raises ``EOFError`` once the file is unmounted."""
        try:
            os.readv(self._descriptor, [self._request])
            _, operation, request_id = _HEADER.unpack_from(self._request)
            if operation in _UNANSWERED:
                return
        except OSError as error:
            _tolerate(error)
            return
        answer = self._answer(operation, self._request[_HEADER.size :])
        status, body = (-errno.ENOSYS, b"") if answer is None else (0, answer)
        try:
            os.writev(
                self._descriptor, [_REPLY.pack(_REPLY.size + len(body), status, request_id), body]
            )
        except OSError as error:
            _tolerate(error)

    def _answer(self, operation: int, body: memoryview) -> bytes | memoryview | None:
        """Carry a request out, and return the body of its reply, or ``None`` if it is unsupported."""
        if operation == _READ:
            offset, length = _TRANSFER.unpack_from(body)
            into = self._reply[: max(0, min(length, self._file.size_bytes - offset))]
            self._file.read(offset, into)
            return into
        if operation == _WRITE:
            offset, length = _TRANSFER.unpack_from(body)
            self._file.write(offset, body[_TRANSFER.size : _TRANSFER.size + length])
            return struct.pack("=I4x", length)
        if operation == _FSYNC and self._flushes:
            self._file.flush()
            return b""
        if operation == _FALLOCATE:
            offset, length, mode = _RANGE.unpack_from(body)
            if mode & (_PUNCH_HOLE | _ZERO_RANGE):
                self._file.zero(offset, length)
            return b""
        return self._answer_about_file(operation)

    def _answer_about_file(self, operation: int) -> bytes | None:
        """Answer the requests that move no data."""
        pages = REQUEST_BYTES // mmap.PAGESIZE
        read_ahead_bytes, time_unit_ns, inode, links = 0, 1, 1, 1
        flags = _BIG_WRITES | _MAX_PAGES
        size_bytes, mode = self._file.size_bytes, stat.S_IFREG | 0o600
        return {
            _INIT: struct.pack(
                "=4I4x2IH34x",
                *_VERSION,
                read_ahead_bytes,
                flags,
                REQUEST_BYTES,
                time_unit_ns,
                pages,
            ),
            _GETATTR: struct.pack(
                "=Q8x2Q44x2I12xI4x",
                _ATTRIBUTES_VALID_S,
                inode,
                size_bytes,
                mode,
                links,
                _BLOCK_BYTES,
            ),
            # Direct I/O bypasses the page cache, which would pass writes on late and out of order.
            _OPEN: struct.pack("=8xI4x", _DIRECT_IO),
            _STATFS: struct.pack("=40x3I28x", _BLOCK_BYTES, _MOST_NAME_BYTES, _BLOCK_BYTES),
            _RELEASE: b"",
            _DESTROY: b"",
        }.get(operation)


def _tolerate(error: OSError) -> None:
    """Raise ``EOFError`` for an unmount, and ignore the errors of a request that was withdrawn."""
    if error.errno in (errno.ENODEV, errno.ECONNABORTED):
        raise EOFError from None
    if error.errno not in (errno.EAGAIN, errno.ENOENT):
        raise error
