"""Serves one file over the kernel's FUSE protocol: all that a loop device needs of its backing file.

Spoken directly, because that takes a dozen requests and no libfuse, and because one thread must
answer the kernel and its own controller in turn, which a library's main loop does not allow.
"""

import errno
import mmap
import os
import stat
import struct
from typing import Protocol

DEVICE = "/dev/fuse"
MOUNT_OPTIONS = (f"rootmode={stat.S_IFREG:o}", "user_id=0", "group_id=0")
REQUEST_BYTES = 1 << 20

_GETATTR, _OPEN, _READ, _WRITE, _STATFS, _RELEASE, _FSYNC = 3, 14, 15, 16, 17, 18, 20
_INIT, _DESTROY, _FALLOCATE = 26, 38, 43
_UNANSWERED = {2, 36, 42}  # Forget, interrupt, and forget in a batch.
_VERSION = (7, 28)
_BIG_WRITES, _MAX_PAGES, _DIRECT_IO = 1 << 5, 1 << 22, 1
_PUNCH_OR_ZERO = 0x02 | 0x10
_HEADER = struct.Struct("=IIQ24x")
_REPLY = struct.Struct("=IiQ")
_TRANSFER = struct.Struct("=8xQI20x")
_RANGE = struct.Struct("=8xQQI")


class File(Protocol):
    size_bytes: int

    def read(self, offset: int, into: memoryview) -> None: ...

    def write(self, offset: int, data: memoryview) -> None: ...

    def zero(self, offset: int, length: int) -> None: ...

    def flush(self) -> None: ...


class Connection:
    def __init__(self, descriptor: int, file: File) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._file = file
        self._request = memoryview(mmap.mmap(-1, REQUEST_BYTES + 4096))
        self._reply = memoryview(mmap.mmap(-1, REQUEST_BYTES))

    def serve_one(self) -> None:
        """Raises ``EOFError`` once the file is unmounted."""
        try:
            os.readv(self._descriptor, [self._request])
            _, operation, unique = _HEADER.unpack_from(self._request)
            if operation in _UNANSWERED:
                return
        except OSError as error:
            _tolerate(error)
            return
        answer = self._answer(operation, self._request[_HEADER.size :])
        status, body = (-errno.ENOSYS, b"") if answer is None else (0, answer)
        try:
            os.writev(
                self._descriptor, [_REPLY.pack(_REPLY.size + len(body), status, unique), body]
            )
        except OSError as error:
            _tolerate(error)

    def _answer(self, operation: int, body: memoryview) -> bytes | memoryview | None:
        if operation == _READ:
            offset, length = _TRANSFER.unpack_from(body)
            into = self._reply[: max(0, min(length, self._file.size_bytes - offset))]
            self._file.read(offset, into)
            return into
        if operation == _WRITE:
            offset, length = _TRANSFER.unpack_from(body)
            self._file.write(offset, body[_TRANSFER.size : _TRANSFER.size + length])
            return struct.pack("=I4x", length)
        if operation == _FSYNC:
            self._file.flush()
            return b""
        if operation == _FALLOCATE:
            offset, length, mode = _RANGE.unpack_from(body)
            if mode & _PUNCH_OR_ZERO:
                self._file.zero(offset, length)
            return b""
        return self._about_the_file(operation)

    def _about_the_file(self, operation: int) -> bytes | None:
        pages = REQUEST_BYTES // mmap.PAGESIZE
        flags = _BIG_WRITES | _MAX_PAGES
        size_bytes, mode = self._file.size_bytes, stat.S_IFREG | 0o600
        return {
            _INIT: struct.pack("=4I4x2IH34x", *_VERSION, 0, flags, REQUEST_BYTES, 1, pages),
            _GETATTR: struct.pack("=Q8x2Q44x2I12xI4x", 86400, 1, size_bytes, mode, 1, 4096),
            # No cache in between, or writes would arrive late and out of order.
            _OPEN: struct.pack("=8xI4x", _DIRECT_IO),
            _STATFS: struct.pack("=40x3I28x", 4096, 255, 4096),
            _RELEASE: b"",
            _DESTROY: b"",
        }.get(operation)


def _tolerate(error: OSError) -> None:
    """A request can be withdrawn at any time."""
    if error.errno in (errno.ENODEV, errno.ECONNABORTED):
        raise EOFError from None
    if error.errno not in (errno.EAGAIN, errno.ENOENT):
        raise error
