"""Raw memory: aligned buffers for direct I/O, and copies that let other threads run."""

import ctypes
import mmap
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from durabench.checkpoint.runtime.libc import LIBC

CHUNK_BYTES = 4 << 20
HUGE_PAGE_BYTES = 2 << 20
#: A shorter copy keeps the GIL, because it ends before another thread could make use of it.
SHORT_COPY_BYTES = 256 << 10
#: Comparing a device with this is several times faster than asking the device for its type.
CPU = torch.device("cpu")

_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18

#: The whole address space as bytes. Slicing it by address is much cheaper than making a view of each
#: tensor.
ADDRESSES = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(0)).cast("B")


def round_up(number: int, unit: int) -> int:
    return number + -number % unit


class AlignedBuffer:
    """Memory that is aligned for direct I/O.

    It is on huge pages if possible, because the kernel pins those far faster.
    """

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = round_up(size_bytes, HUGE_PAGE_BYTES)
        mapping = mmap.mmap(-1, self.size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # Without MADV_WIPEONFORK, each fork of a data loader would make every page
            # copy-on-write.
            for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with suppress(OSError):
                    mapping.madvise(advice)
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self.address = round_up(start, HUGE_PAGE_BYTES)
        self.view = memoryview(mapping)[self.address - start :][: self.size_bytes]

    def tensor(self, offset: int, size_bytes: int) -> torch.Tensor:
        return torch.frombuffer(self.view, dtype=torch.uint8, offset=offset, count=size_bytes)


# Fresh memory is slow to touch, so used chunks are kept. A deque needs no lock, which matters
# because a fork could leave a lock held for ever in the child.
_spare_chunks: deque[AlignedBuffer] = deque(maxlen=12)


def take_chunk() -> AlignedBuffer:
    try:
        return _spare_chunks.pop()
    except IndexError:
        return AlignedBuffer(CHUNK_BYTES)


def return_chunk(chunk: AlignedBuffer) -> None:
    _spare_chunks.append(chunk)


@contextmanager
def borrowed_chunk() -> Iterator[AlignedBuffer]:
    chunk = take_chunk()
    try:
        yield chunk
    finally:
        return_chunk(chunk)


def copy(target: int, source: int, size_bytes: int) -> None:
    """Copy bytes from the address ``source`` to the address ``target``."""
    if size_bytes < SHORT_COPY_BYTES:
        ADDRESSES[target : target + size_bytes] = ADDRESSES[source : source + size_bytes]
    else:
        ctypes.memmove(target, source, size_bytes)


def prefer_huge_pages(address: int, size_bytes: int) -> None:
    """Ask for huge pages in memory that is about to be filled, so that it takes fewer page faults."""
    start = round_up(address, HUGE_PAGE_BYTES)
    length = (address + size_bytes - start) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
    if sys.platform == "linux" and length > 0:
        LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_HUGEPAGE)


def advise(address: int, size_bytes: int, advice: int) -> None:
    """Give Linux advice about the pages that hold these bytes. It is free to refuse."""
    if sys.platform == "linux":
        start = address - address % mmap.PAGESIZE
        LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size_bytes - start), advice)


def address_of(data: bytearray) -> int:
    return ctypes.addressof((ctypes.c_char * len(data)).from_buffer(data))


_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_bytes_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyBytes_AsString", ctypes.pythonapi)
)


def new_bytes(size_bytes: int) -> tuple[bytes, int]:
    """Return ``bytes`` whose contents are not set yet, and the address at which to fill them."""
    data = _new_bytes(None, size_bytes)
    return data, _bytes_address(data)


def new_storage(size_bytes: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size_bytes, device=CPU)  # type: ignore[no-untyped-call]


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a flat tensor of bytes that shares the storage's memory, on any device."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def host_address(storage: torch.UntypedStorage) -> int | None:
    """Return the address of the storage's bytes, or ``None`` if they are on an accelerator."""
    return storage.data_ptr() if storage.device == CPU else None
