"""Notices I/O that is queued through io_uring or Linux AIO, which the model cannot follow.

The kernel does such work at a time that no system call shows. A run that may write or flush in this way
is given up at once, whatever it leaves in the end. One that only reads so, or submits nothing, goes on.
"""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from durabench.engines.model.memory_maps import shared_regions
from durabench.engines.model.trace_builder import unmodelled
from durabench.system.linux.libc import LIBC, checked
from durabench.system.syscalls.stopped import StoppedCall

#: The start of an AIO request (``struct iocb``), up to its operation and its descriptor.
_AIO_REQUEST = struct.Struct("=16xH2xi")
#: ``IOCB_CMD_PREAD``, ``POLL``, ``NOOP`` and ``PREADV``.
_AIO_HARMLESS = {0, 5, 6, 7}
_MOST_AIO_REQUESTS = 65536

#: The ``IORING_OP_*`` that change no file: no-op, reads, polls, time-outs, sockets, close and stat.
_RING_HARMLESS = {0, 1, 4, 22, 6, 7, 11, 12, 14, 15, 9, 10, 13, 16, 26, 27, 19, 21, 24, 29}
#: A ring's requests lie at this offset of its file, and each begins with its operation.
_REQUESTS_OFFSET, _REQUEST_BYTES = 0x10000000, 64
#: The flags of a ring whose requests a kernel thread takes with no call, and of one with no mapping.
_SETUP_SQPOLL, _SETUP_NO_MMAP = 0x2, 0x4000
_SETUP_FLAGS_OFFSET = 8
_PIDFD_GETFD = 438
_NOTHING_SUBMITTED = re.compile(r"^SqTail:\s*0$", re.MULTILINE)


def aio_changes(call: StoppedCall) -> Iterator[str]:
    """Yield a link in ``/proc`` to each file that an ``io_submit`` asks to write or flush."""
    _, count, requests, *_ = call.arguments
    for address in call.words(requests, min(count, _MOST_AIO_REQUESTS)):
        request = _memory(call.thread_id, address, _AIO_REQUEST.size)
        if len(request) == _AIO_REQUEST.size:
            operation, descriptor = _AIO_REQUEST.unpack(request)
            if operation not in _AIO_HARMLESS:
                yield call.descriptor_path(descriptor)


class Rings:
    """The io_uring instances that the run has set up."""

    def __init__(self) -> None:
        #: The tracer's own descriptors for the rings that take requests with no call.
        self._polled: list[int] = []
        self._all_mapped = True

    def add(self, call: StoppedCall, descriptor: int) -> None:
        """Note the ring that an ``io_uring_setup`` has just made."""
        flags = call.word(call.arguments[1] + _SETUP_FLAGS_OFFSET)
        self._all_mapped &= not flags & _SETUP_NO_MMAP
        if flags & _SETUP_SQPOLL:
            try:
                self._polled.append(_copy_descriptor(call.thread_id, descriptor))
            except OSError:
                _give_up()

    def check_submission(self, call: StoppedCall) -> None:
        """Give up if an ``io_uring_enter`` may be about to submit a change to any file."""
        if not call.arguments[1] & 0xFFFFFFFF:
            return
        tables = [
            _memory(call.thread_id, region.start, region.end - region.start)
            for region in shared_regions(call.thread_id)
            if region.name.endswith(b"[io_uring]") and region.offset_bytes == _REQUESTS_OFFSET
        ]
        operations = {operation for table in tables for operation in table[::_REQUEST_BYTES]}
        if not (self._all_mapped and tables and all(tables) and operations <= _RING_HARMLESS):
            _give_up()

    def check_polled(self) -> None:
        """Give up if any request has been put in a ring that needs no call. Call it after the run."""
        for descriptor in self._polled:
            if not _NOTHING_SUBMITTED.search(Path(f"/proc/self/fdinfo/{descriptor}").read_text()):
                _give_up()


def _give_up() -> NoReturn:
    unmodelled("it may write or flush through io_uring, which no system call shows")


def _memory(thread_id: int, address: int, size_bytes: int) -> bytes:
    with open(f"/proc/{thread_id}/mem", "rb", buffering=0) as memory:
        try:
            return os.pread(memory.fileno(), size_bytes, address)
        except (OSError, OverflowError):
            return b""


def _copy_descriptor(thread_id: int, descriptor: int) -> int:
    """Return a descriptor of this process for one of a thread's open files."""
    status = Path(f"/proc/{thread_id}/status").read_bytes()
    process = os.pidfd_open(int(status.partition(b"\nTgid:")[2].split()[0]))
    try:
        return checked(LIBC.syscall(_PIDFD_GETFD, process, descriptor, 0))
    finally:
        os.close(process)
