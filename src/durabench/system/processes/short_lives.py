"""Makes short-lived children cheap. Most of such a child's time goes to page faults.

A search forks thousands of children, and each one touches fresh memory a small page at a time. Timed
children are left as they are, since a real job has none of this.
"""

import ctypes
import gc
import importlib
import mmap
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from durabench.checkpoint.io.memory import HUGE_PAGE_BYTES, round_up
from durabench.records.sizes import KIB, MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
#: glibc takes nothing of this size or more from its heap, whatever it is told.
_LARGEST_ON_HEAP_BYTES = 32 * MIB
#: The room on huge pages is made from so many blocks of this size. Only what is used takes memory.
_BLOCKS, _BLOCK_BYTES = 3, 30 * MIB
#: The heap's holes are filled with blocks of these sizes, so that only smaller ones remain.
_FILLER_BYTES = (2 * MIB, 128 * KIB)
#: torch imports this in its first save or load, which would be once in every child.
_LAZY_IN_TORCH = "torch.utils.serialization"

_blocks_open = 0


def _glibc() -> ctypes.CDLL | None:
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        return None
    # It is a handle of its own, because these declarations would otherwise hold for every caller.
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t
    libc.malloc.argtypes = libc.free.argtypes = libc.sbrk.argtypes = [ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    libc.mallopt.argtypes = [ctypes.c_int, ctypes.c_int]
    return libc


_GLIBC = _glibc()


@contextmanager
def short_lived_children() -> Iterator[None]:
    """Have each child that is forked during the block, and each of theirs, set up for a short life."""
    global _blocks_open
    if "torch" in sys.modules:
        with suppress(ImportError):
            importlib.import_module(_LAZY_IN_TORCH)
    _blocks_open += 1
    try:
        yield
    finally:
        _blocks_open -= 1


def set_up_child() -> None:
    """Call this in a new child. It does nothing outside ``short_lived_children``."""
    if not _blocks_open:
        return
    # A collection would write to every inherited object, and so copy every page.
    gc.freeze()
    if _GLIBC:
        _allocate_from_huge_pages(_GLIBC)


def _allocate_from_huge_pages(libc: ctypes.CDLL) -> None:
    """Make ``malloc`` take large buffers from huge pages, and keep them when they are freed."""
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP_BYTES)
    # A large free gives back the heap's unused end, which may be the parent's own huge pages.
    libc.mallopt(_M_TRIM_THRESHOLD, 0)
    libc.free(libc.malloc(min(_FILLER_BYTES)))
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _BLOCKS * _BLOCK_BYTES)
    # A buffer in one of the heap's holes would be copied from the parent, a small page at a time.
    inherited_end = libc.sbrk(0)
    for size_bytes in _FILLER_BYTES:
        while 0 < libc.malloc(size_bytes) < inherited_end - size_bytes:
            pass
    blocks = [libc.malloc(_BLOCK_BYTES) for _ in range(_BLOCKS)]
    for block in reversed(blocks):
        libc.free(block)
    start, end = round_up(blocks[0] + HUGE_PAGE_BYTES // 2, HUGE_PAGE_BYTES), libc.sbrk(0)
    # Under another allocator, the blocks are not on the heap at all.
    if inherited_end < start < end:
        libc.madvise(start, (end - start) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        libc.malloc(start - blocks[0])
