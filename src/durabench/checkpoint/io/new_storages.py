"""Makes many storages at once, on huge pages where those can be had.

Memory that has never been touched costs a fault for each page. On small pages, that takes longer than
a fast disk takes to read the bytes. Slices of one large block would avoid it, but they could not be
resized or freed alone. So each storage is an ordinary one from torch's allocator, and the kernel is
advised about the memory that neighbours share. Where it ignores the advice, only speed is lost.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from torch import UntypedStorage

from durabench.checkpoint.io import memory

#: glibc takes every block under this size from its heap. A larger one may get a mapping of its own.
_SMALL_BYTES = 128 << 10
_SMALL_SHARE = 0.9
#: glibc never takes a block of 32 MiB or more from its heap.
_STRETCH_BYTES = 30 << 20
#: Storages are made in groups of up to this size. A group fits in a stretch.
_GROUP_BYTES = 26 << 20
#: The first group is smaller, because no read can begin until it has been made.
_FIRST_GROUP_BYTES = 8 << 20
#: Storages count as neighbours if no more than the allocator's own bookkeeping lies between them.
_GAP_BYTES = 16 << 10
_MADV_COLLAPSE = 25


def allocate(sizes_bytes: Sequence[int]) -> Iterator[UntypedStorage]:
    """Yield a new storage of each size. The caller should be about to fill them all."""
    small_bytes = sum(size for size in sizes_bytes if size < _SMALL_BYTES)
    # Preparing the heap draws larger storages into it too, and glibc seldom returns the heap's memory
    # to the system. So it is only for tensors that would nearly all lie there anyway.
    if small_bytes > max(_GROUP_BYTES, _SMALL_SHARE * sum(sizes_bytes)) and _has_huge_pages():
        return _from_a_prepared_heap(sizes_bytes)
    return _joined_afterwards(sizes_bytes)


def _joined_afterwards(sizes_bytes: Sequence[int]) -> Iterator[UntypedStorage]:
    """Allocate each group, and then advise on each stretch of memory that its storages cover."""
    previous: list[tuple[int, int]] = []
    for group in _groups(sizes_bytes):
        storages = list(map(memory.new_storage, group))
        spans = list(zip(map(UntypedStorage.data_ptr, storages), group, strict=True))
        start = end = 0
        # The previous group is included for the huge page that lies between the two.
        for address, size_bytes in sorted(previous + spans):
            if address > end + _GAP_BYTES:
                _put_on_huge_pages(start, end - start)
                start = address
            end = address + size_bytes
        _put_on_huge_pages(start, end - start)
        previous = spans
        yield from storages


def _from_a_prepared_heap(sizes_bytes: Sequence[int]) -> Iterator[UntypedStorage]:
    """Before each group, allocate a stretch, advise on it and free it. The group is then cut from it.

    That is twice as fast as joining the pages afterwards, when every few pages hold a block's header.
    """
    # glibc gives the first stretch a mapping of its own. Once that has been freed, it takes blocks of
    # that size from the heap, as it would after any tensor of that size had been freed.
    memory.new_storage(_STRETCH_BYTES)
    for group in _groups(sizes_bytes):
        stretch = memory.new_storage(_STRETCH_BYTES)
        _put_on_huge_pages(stretch.data_ptr(), _STRETCH_BYTES)
        del stretch
        for size_bytes in group:
            storage = memory.new_storage(size_bytes)
            if size_bytes >= _GROUP_BYTES:
                _put_on_huge_pages(storage.data_ptr(), size_bytes)
            yield storage


def _groups(sizes_bytes: Sequence[int]) -> Iterator[Sequence[int]]:
    first, room_bytes = 0, _FIRST_GROUP_BYTES
    for index, size_bytes in enumerate(sizes_bytes, 1):
        room_bytes -= size_bytes
        if room_bytes <= 0 or index == len(sizes_bytes):
            yield sizes_bytes[first:index]
            first, room_bytes = index, _GROUP_BYTES


def _put_on_huge_pages(address: int, size_bytes: int) -> None:
    start = memory.round_up(address, memory.HUGE_PAGE_BYTES)
    whole_pages = (address + size_bytes - start) // memory.HUGE_PAGE_BYTES
    if whole_pages > 0:
        memory.prefer_huge_pages(address, size_bytes)
        # The allocator has written a header before each block. A fault makes no huge page where a small
        # one already is, so those have to be replaced.
        if _has_huge_pages():
            memory.advise(start, whole_pages * memory.HUGE_PAGE_BYTES, _MADV_COLLAPSE)


@cache
def _has_huge_pages() -> bool:
    """Return whether the system allows huge pages. MADV_COLLAPSE would make them even if it does not."""
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False
