"""The keys that make steps differ. Step N is step 0 with every 64-bit word XORed with N's key.

A key changes only mantissa bits, so values keep their scale. Moving between any two steps takes one
pass over the memory. Undoing a key lets the judge check any step against the digests of step 0.

A word holds one or more elements, and the bits of one element are called a lane.
"""

from functools import lru_cache

import torch

from durabench.banks.spec import TensorSpec

_MANTISSA_BITS = {
    torch.bfloat16: 7,
    torch.float16: 10,
    torch.float32: 23,
    torch.float64: 52,
    torch.bool: 1,
}
#: 2**64 divided by the golden ratio. Its bits give each lane a different odd multiplier.
_SPREAD = 0x9E3779B97F4A7C15


def _lanes(dtype: torch.dtype) -> tuple[int, int]:
    """Return the width of a lane in bits, and how many of its low bits a key may change."""
    width = min(dtype.itemsize, 8) * 8
    return width, _MANTISSA_BITS.get(dtype, 2 if width == 8 else 7)


def _in_each_lane(value: int, width: int) -> int:
    return sum(value << shift for shift in range(0, 64, width))


def mantissa_mask(dtype: torch.dtype) -> int:
    width, bits = _lanes(dtype)
    return _in_each_lane((1 << bits) - 1, width)


@lru_cache(maxsize=4096)
def step_key(dtype: torch.dtype, step: int) -> int:
    """Return the step's key. It is zero for step 0, and repeats only when a word's bits run out."""
    width, bits = _lanes(dtype)
    key = 0
    for lane in range(64 // width):
        # Read the step as digits of ``bits`` bits. The lowest digit changes every lane, so
        # consecutive steps differ in every element. Each higher digit changes one more lane.
        value = step * (_SPREAD >> lane | 1) + (step >> bits * lane if lane else 0)
        key |= value % (1 << bits) << width * lane
    return key


def tensor_key(tensor: TensorSpec, step: int) -> int:
    """Return the key that a tensor has at a step. A frozen tensor keeps the key of step 0."""
    return step_key(tensor.dtype, tensor.last_change(step))


def poison_key(dtype: torch.dtype) -> int:
    """Return a key that flips every sign, which no step does.

    A bool has no sign, so for bools the key inverts every second element.
    """
    if dtype is torch.bool:
        return _in_each_lane(1, 16)
    width, _ = _lanes(dtype)
    return _in_each_lane(1 << width - 1, width)
