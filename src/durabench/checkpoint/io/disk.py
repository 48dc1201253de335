"""Reads and writes that bypass the page cache with direct I/O, where the filesystem allows it."""

import ctypes
import errno
import fcntl
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from durabench.checkpoint.io import filesystems
from durabench.checkpoint.io.memory import CHUNK_BYTES
from durabench.checkpoint.runtime.libc import LIBC

_O_DIRECT = getattr(os, "O_DIRECT", 0)
_PAGE_BYTES = 4096
_AT_EMPTY_PATH = 0x1000
_STATX_DIOALIGN = 0x2000
_STATX = struct.Struct("=I152xI96x")  # stx_mask, stx_dio_offset_align
#: Pages this far behind a buffered write have probably reached the disk, so they can be dropped.
_WRITE_BEHIND_BYTES = 64 << 20
_CLOSED_BY_A_CHILD = (
    "rclone ends an upload when a child process closes its copy of the descriptor. Save again, and "
    "let no child process start a program or exit until the save has finished."
)


class DiskFile:
    """An open file that uses direct I/O if it can, and buffered I/O otherwise.

    Offsets, lengths and memory addresses must be multiples of ``alignment_bytes``. If ``in_order``
    is set, the mount may refuse any write but one at the file's end, and any other change of size.
    It may also start a new download for each read that does not follow the last.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        alignment_bytes, self.in_order = _demands_of(descriptor)
        if self.in_order:
            # Direct I/O would pad the last block, and the padding could not be cut off. The kernel
            # would also split each read into requests that arrive in any order.
            self.direct, self.alignment_bytes = False, 1
            return
        self.direct = 0 < alignment_bytes <= CHUNK_BYTES // 4 and self._set_direct(True)
        self.alignment_bytes = max(alignment_bytes, _PAGE_BYTES) if self.direct else _PAGE_BYTES

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Turn direct I/O off after the block, so the descriptor's owner can make unaligned reads."""
        try:
            yield
        finally:
            if self.direct:
                self._set_direct(False)

    def reserve(self, size_bytes: int) -> None:
        """Allocate the file's space before writing.

        The kernel runs writes that extend a file one at a time, and a full disk is better found
        early.
        """
        # posix_fallocate would write to every block on a filesystem that lacks the call.
        if fallocate := getattr(LIBC, "fallocate64", None) or getattr(LIBC, "fallocate", None):
            if fallocate(self._descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size_bytes)) == 0:
                return
            code = ctypes.get_errno()
            if code not in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EINTR):
                raise OSError(code, os.strerror(code))
        self.truncate(size_bytes)

    def truncate(self, size_bytes: int) -> None:
        os.ftruncate(self._descriptor, size_bytes)

    def write(self, data: memoryview, offset: int) -> None:
        done = 0
        while done < len(data):
            was_direct = self.direct
            try:
                count = os.pwrite(self._descriptor, data[done:], offset + done)
            except OSError as error:
                if self.in_order and error.errno == errno.EBADF:
                    error.add_note(_CLOSED_BY_A_CHILD)
                self._fall_back(error, was_direct)
                continue
            if not count:
                raise OSError(errno.EIO, "The filesystem took none of a write")
            done += count
        if not self.direct:
            self._write_behind(offset, len(data))

    def read(self, into: memoryview, offset: int, needed_bytes: int) -> bool:
        """Read from the offset, and return whether the file had at least ``needed_bytes`` there."""
        done = 0
        while done < needed_bytes:
            was_direct = self.direct
            try:
                count = os.preadv(self._descriptor, [into[done:]], offset + done)
            except OSError as error:
                self._fall_back(error, was_direct)
                continue
            if not count:
                return False
            done += count
        return True

    def _fall_back(self, error: OSError, was_direct: bool) -> None:
        """Switch to buffered I/O if direct I/O caused the error, and otherwise raise it.

        Some filesystems accept O_DIRECT, and then refuse the read or write.
        """
        if not (was_direct and error.errno == errno.EINVAL and self._set_direct(False)):
            raise error
        self.direct = False

    def _set_direct(self, on: bool) -> bool:
        try:
            flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~_O_DIRECT
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | (_O_DIRECT if on else 0))
        except OSError:
            return False
        return True

    def _write_behind(self, offset: int, size_bytes: int) -> None:
        """Keep the disk busy before the flush, and keep the checkpoint from filling the page cache.

        POSIX_FADV_DONTNEED starts the write-back of dirty pages, and drops clean ones. It leaves
        any write error for the flush to report.
        """
        if sys.platform == "linux":
            for start in (offset, offset - _WRITE_BEHIND_BYTES):
                if start >= 0:
                    with suppress(OSError):
                        os.posix_fadvise(
                            self._descriptor, start, size_bytes, os.POSIX_FADV_DONTNEED
                        )


def _demands_of(descriptor: int) -> tuple[int, bool]:
    """Return the alignment that direct I/O needs on this file, and whether to use it in order.

    The alignment is zero if there is no direct I/O. tmpfs, and ext4 with ``data=journal``, accept
    O_DIRECT and then ignore it. They count as zero too.
    """
    if not _O_DIRECT or sys.platform != "linux":
        return 0, False
    facts = ctypes.create_string_buffer(_STATX.size)
    statx = getattr(LIBC, "statx", None)
    if statx and statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, facts) == 0:
        mask, alignment_bytes = _STATX.unpack(facts.raw)
        if mask & _STATX_DIOALIGN:
            return int(alignment_bytes), False
    number = filesystems.number_of(descriptor)
    return 0 if number == filesystems.TMPFS else _PAGE_BYTES, number in filesystems.IN_ORDER
