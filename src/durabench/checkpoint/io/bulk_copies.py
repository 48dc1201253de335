"""Copies into memory that has never been touched, with few page faults and few turns at the GIL.

The system calls here are only shortcuts. Where the system refuses one, the result is the same.
"""

import ctypes
import os
import sys
from array import array
from collections.abc import Sequence

from durabench.checkpoint.io import memory
from durabench.checkpoint.runtime.libc import LIBC

#: From this size on, a span is worth system calls of its own.
_LONG_BYTES = 128 << 10
_MADV_POPULATE_WRITE = 23
#: The kernel takes no more spans than this in one call.
_MOST_SPANS = 1024
_FEWEST_SPANS = 8
_copy_between_processes = (
    getattr(LIBC, "process_vm_readv", None) if sys.platform == "linux" else None
)

#: The target's address, the source's address, and the number of bytes.
Span = tuple[int, int, int]


def fill(target: int, source: int, size_bytes: int) -> None:
    """Work like ``memory.copy``, but first make all the target's pages in one system call."""
    if size_bytes >= _LONG_BYTES:
        memory.advise(target, size_bytes, _MADV_POPULATE_WRITE)
    memory.copy(target, source, size_bytes)


def fill_all(spans: Sequence[Span]) -> None:
    """Copy every span. The short ones are copied together, while other threads have the GIL."""
    short = []
    for span in spans:
        if span[2] < _LONG_BYTES:
            short.append(span)
        else:
            fill(*span)
    for first in range(0, len(short), _MOST_SPANS):
        group = short[first : first + _MOST_SPANS]
        if len(group) < _FEWEST_SPANS or not _copied_by_kernel(group):
            for span in group:
                memory.copy(*span)


def _copied_by_kernel(spans: Sequence[Span]) -> bool:
    """Have the kernel copy from this process to itself, and return whether it copied everything.

    No other call copies a list of spans. A sandbox may forbid it.
    """
    if not _copy_between_processes:
        return False
    targets, sources, sizes_bytes = zip(*spans, strict=True)
    local, remote = _vectors(targets, sizes_bytes), _vectors(sources, sizes_bytes)
    count, no_flags = ctypes.c_ulong(len(spans)), ctypes.c_ulong(0)
    copied_bytes = _copy_between_processes(os.getpid(), local, count, remote, count, no_flags)
    return bool(copied_bytes == sum(sizes_bytes))


def _vectors(addresses: Sequence[int], sizes_bytes: Sequence[int]) -> object:
    """Return a pointer to an array of ``struct iovec``."""
    fields = array("L", [0]) * (2 * len(addresses))
    fields[::2], fields[1::2] = array("L", addresses), array("L", sizes_bytes)
    return ctypes.byref(ctypes.c_char.from_buffer(fields))
