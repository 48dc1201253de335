"""Fills memory quickly with values that look like weights and do not repeat.

Drawing each value at random would take ten times longer than saving it. So two pools are drawn
once: one of normally distributed values, and one of noise for their mantissas. Each chunk of a
tensor is the XOR of a slice of each pool, at random offsets, and of one random word that changes
only mantissas.
"""

import mmap
from contextlib import suppress
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from durabench.banks.keys import mantissa_mask
from durabench.banks.spec import TensorSpec
from durabench.checkpoint.io.memory import HUGE_PAGE_BYTES, round_up

Words = NDArray[np.uint64]

_CHUNK_WORDS = 1 << 14
_POOL_WORDS = 1 << 16


def allocate(size_bytes: int) -> mmap.mmap:
    """Return at least so much page-aligned memory, on huge pages if possible.

    The mapping is private, so a saver that forks to take its snapshot really gets a copy.
    """
    # Linux aligns a mapping to a huge page only if its length is a whole number of them.
    memory = mmap.mmap(-1, round_up(size_bytes, HUGE_PAGE_BYTES), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        # A short tail is cheaper on small pages, since the kernel must clear all of a huge one.
        pages = (size_bytes + HUGE_PAGE_BYTES // 2) // HUGE_PAGE_BYTES
        memory.madvise(mmap.MADV_HUGEPAGE, 0, pages * HUGE_PAGE_BYTES)
    return memory


@lru_cache(maxsize=16)
def _pools(dtype: torch.dtype, deviation: float, squared: bool) -> tuple[Words, Words]:
    """Return the pool of values and the pool of mantissa noise, as 64-bit words."""
    random = np.random.default_rng(0)
    draws = random.standard_normal(_POOL_WORDS * 8 // dtype.itemsize, np.float32) * deviation
    values = torch.from_numpy(draws**2 if squared else draws).to(dtype)
    noise = random.integers(1 << 64, size=_POOL_WORDS, dtype=np.uint64)
    return values.view(torch.uint8).numpy().view(np.uint64), noise & np.uint64(mantissa_mask(dtype))


def prepare(tensor: TensorSpec) -> None:
    """Draw this tensor's pools now, so that forked children inherit them."""
    _pools(tensor.dtype, tensor.deviation, tensor.squared)


def fill(words: Words, tensor: TensorSpec, random: np.random.Generator) -> None:
    values, noise = _pools(tensor.dtype, tensor.deviation, tensor.squared)
    mask = mantissa_mask(tensor.dtype)
    starts = range(0, len(words), _CHUNK_WORDS)
    draws = random.bit_generator.random_raw((len(starts), 3)).tolist()
    for start, (first, second, own) in zip(starts, draws, strict=True):
        chunk = words[start : start + _CHUNK_WORDS]
        first, second = (draw % (_POOL_WORDS - len(chunk)) for draw in (first, second))
        np.bitwise_xor(values[first:][: len(chunk)], noise[second:][: len(chunk)], out=chunk)
        chunk ^= np.uint64(own & mask)
