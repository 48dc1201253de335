"""Copies many blocks of host memory to their places in one buffer, on several cores.

How a block is copied depends on its size. A call that releases the GIL must get it back, and threads
that do so every few microseconds keep putting each other to sleep. Two are then no faster than one.
So only a large block gets a call of its own. Blocks of middle size are copied hundreds to a call, by
torch, and the caller copies the smallest without releasing the GIL.
"""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from durabench.checkpoint.io.memory import ADDRESSES, round_up
from durabench.checkpoint.runtime.pool import ThreadPool

_MOST_COPIERS = 8
_BATCH_BYTES = 16 << 20
_LAST_BATCH_BYTES = 2 << 20
_WORD = torch.int64
#: Torch would start threads of its own for a block of 32,768 words or more.
_MIDDLE_BYTES = range(32 << 10, 32768 * _WORD.itemsize, _WORD.itemsize)
#: The two views of a block take about 1 KiB, so this bounds their memory.
_MOST_VIEWED_BLOCKS = 100_000

#: A block's number among the sources, its target address, and its size in bytes.
_Block = tuple[int, int, int]
#: A block's number, how far into it the part starts, the part's target address, and its size.
_Part = tuple[int, int, int, int]
#: It is given the address of every source, and copies its share of them.
_Batch = Callable[[Sequence[int]], None]

_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)


class Gatherer:
    """Copies blocks to given addresses. It is faster when the blocks lie where they did last time.

    It keeps only a plan that follows from addresses and sizes, and compares those on every call. It
    keeps no contents, and keeps no memory alive.
    """

    def __init__(self) -> None:
        self._layout: tuple[list[int], list[int]] | None = None
        #: Whether there is enough to copy that starting threads pays.
        self._shared = False
        self._small: list[_Block] = []
        self._batches: list[_Batch] = []

    def copy(self, targets: list[int], sources: list[int], sizes_bytes: list[int]) -> None:
        """Copy from each source address to its target. When this returns or raises, no copy runs."""
        if (targets, sizes_bytes) != self._layout:
            self._layout, self._shared = None, sum(sizes_bytes) > _BATCH_BYTES
            self._small, self._batches = _plan(targets, sizes_bytes, self._shared)
            self._layout = (targets, sizes_bytes)
        waiting = deque(self._batches)
        work = partial(_work_off, waiting, sources)
        helpers = min(_copiers(), len(waiting)) - 1 if waiting and self._shared else 0
        with ThreadPool(helpers) as pool:
            try:
                for _ in range(helpers):
                    pool.submit(work)
                for number, target, size_bytes in self._small:
                    start = sources[number]
                    ADDRESSES[target : target + size_bytes] = ADDRESSES[start : start + size_bytes]
                work()
            finally:
                waiting.clear()


def _work_off(waiting: deque[_Batch], sources: list[int]) -> None:
    while waiting:
        try:
            batch = waiting.popleft()
        except IndexError:
            return  # Another thread took the last one.
        batch(sources)


def _plan(
    targets: list[int], sizes_bytes: list[int], shared: bool
) -> tuple[list[_Block], list[_Batch]]:
    """Return the blocks that the caller copies itself, and batches of all the others."""
    small, middle, large = list[_Block](), list[_Block](), list[_Block]()
    for number, (target, size_bytes) in enumerate(zip(targets, sizes_bytes, strict=True)):
        if size_bytes < _MIDDLE_BYTES.start:
            kind = small
        elif shared and size_bytes in _MIDDLE_BYTES and len(middle) < _MOST_VIEWED_BLOCKS:
            kind = middle
        else:
            kind = large
        kind.append((number, target, size_bytes))
    batches: list[_Batch] = list(map(_ViewedBatch, _grouped(middle)))
    batches += (partial(_copy_parts, parts) for parts in _cut(large))
    return small, batches


def _cut(blocks: list[_Block]) -> Iterator[list[_Part]]:
    """Yield batches, and cut a block wherever one ends.

    The batches shrink towards the end, so that no thread waits long for another to finish.
    """
    left_bytes = sum(size_bytes for _, _, size_bytes in blocks)
    parts, room_bytes = list[_Part](), 0
    for number, target, size_bytes in blocks:
        done = 0
        while done < size_bytes:
            if not room_bytes:
                share_bytes = round_up(left_bytes // _MOST_COPIERS + 1, _LAST_BATCH_BYTES)
                room_bytes = min(share_bytes, 2 * _BATCH_BYTES, left_bytes)
                left_bytes -= room_bytes
            count = min(size_bytes - done, room_bytes)
            parts.append((number, done, target + done, count))
            done, room_bytes = done + count, room_bytes - count
            if not room_bytes:
                yield parts
                parts = []


def _copy_parts(parts: list[_Part], sources: Sequence[int]) -> None:
    for number, skipped_bytes, target, size_bytes in parts:
        ctypes.memmove(target, sources[number] + skipped_bytes, size_bytes)


def _grouped(blocks: list[_Block]) -> Iterator[list[_Block]]:
    """Yield batches of about equal size, made of whole blocks."""
    first = total_bytes = 0
    for end, (_, _, size_bytes) in enumerate(blocks, 1):
        total_bytes += size_bytes
        if total_bytes >= _BATCH_BYTES or end == len(blocks):
            yield blocks[first:end]
            first, total_bytes = end, 0


class _ViewedBatch:
    """Blocks that one call of torch copies, through tensors that view their addresses as words.

    Making a view costs a good part of a copy, so the views are kept until the addresses change.
    """

    def __init__(self, blocks: list[_Block]) -> None:
        self._numbers, self._targets, self._sizes_bytes = zip(*blocks, strict=True)
        self._target_views: tuple[torch.Tensor, ...] = ()
        self._sources: list[int] = []
        self._source_views: tuple[torch.Tensor, ...] = ()

    def __call__(self, sources: Sequence[int]) -> None:
        addresses = list(map(sources.__getitem__, self._numbers))
        # Views that were made in inference mode can be written only in it, and the caller's mode may
        # differ from one save to the next. A mode such as torch's fake tensors would skip the copy.
        with torch.inference_mode(), torch._C._DisableTorchDispatch():
            if not self._target_views:
                self._target_views = self._views(self._targets)
            if addresses != self._sources:
                self._sources, self._source_views = addresses, self._views(addresses)
            torch._foreach_copy_(self._target_views, self._source_views)

    def _views(self, addresses: Sequence[int]) -> tuple[torch.Tensor, ...]:
        views = tuple(
            torch.frombuffer(ADDRESSES, dtype=_WORD, offset=address, count=size // _WORD.itemsize)
            for address, size in zip(addresses, self._sizes_bytes, strict=True)
        )
        # The memory may be freed while the views are kept. A debugging aid that reads every tensor
        # in gc.get_objects() would then crash.
        for view in (*views, views):
            _hide_from_collector(view)
        return views


def _copiers() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, _MOST_COPIERS)
