"""Puts this process's heap on huge pages, which makes each later fork a third cheaper."""

import ctypes
import sys
from functools import cache
from pathlib import Path

from durabench.checkpoint.io.memory import HUGE_PAGE_BYTES, round_up
from durabench.system.linux.libc import LIBC

_MADV_COLLAPSE = 25


@cache
def prepare_to_fork_often() -> None:
    """Move the heap onto huge pages. This does nothing before Linux 6.1.

    A fork copies a page table entry for each page and an exit frees it, so fewer pages cost less.
    """
    if sys.platform != "linux":
        return
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, access, _, _, _, *name = line.split()
        if access == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            last = end - HUGE_PAGE_BYTES
            for page in range(round_up(start, HUGE_PAGE_BYTES), last + 1, HUGE_PAGE_BYTES):
                LIBC.madvise(
                    ctypes.c_void_p(page), ctypes.c_size_t(HUGE_PAGE_BYTES), _MADV_COLLAPSE
                )
