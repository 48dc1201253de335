"""Descriptions of banks. They are small enough to pass around, and any process can build one."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from durabench.records.schema import HOST, BankFacts, Note

#: In a partly frozen bank, one tensor changes once in this many steps.
_SLOW_PERIOD = 7


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a bank: its name, dtype and shape, and how its values are distributed."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: The standard deviation of its values, before any squaring.
    deviation: float = 0.02
    #: Whether the values are squared, as those of Adam's second moment are.
    squared: bool = False
    #: For one rank's share of a tensor: the name of the whole tensor, and the share's first row.
    origin: tuple[str, int] | None = None
    #: It changes once in this many steps. A frozen tensor, which never changes, has 0.
    period: int = 1

    def last_change(self, step: int) -> int:
        """Return the step whose values it still has at ``step``."""
        return step - step % self.period if self.period else 0

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class BankSpec:
    """All that is needed to build a bank's tensors."""

    shape: str
    seed: int
    tensors: tuple[TensorSpec, ...]
    #: The real checkpoint that gives step 0 its values. Without one they come from the seed.
    source: Path | None = None
    #: The bank's size divided by that of the real model that it stands for, if any.
    scale: float | None = None
    #: What the user should know about how the real checkpoint was read.
    notes: tuple[Note, ...] = ()
    #: Where the timed saves find the tensors.
    device: str = HOST
    #: The rank whose shard this is.
    rank: int = 0

    @cached_property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)

    @cached_property
    def layout(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        return {tensor.name: (tensor.dtype, tensor.shape) for tensor in self.tensors}

    @property
    def has_frozen(self) -> bool:
        return any(not tensor.period for tensor in self.tensors)

    def partly_frozen(self) -> "BankSpec":
        """Return the bank of a job that trains only some of its tensors.

        The first half of the bytes never change, and the next tensor seldom does. At least one large
        tensor changes at every step, so that steps can still be told apart.
        """
        tensors, frozen_bytes, period = [], 0, 0
        trained = max(reversed(self.tensors), key=lambda tensor: tensor.size_bytes)
        for tensor in self.tensors:
            frozen_bytes += tensor.size_bytes
            if 2 * frozen_bytes > self.size_bytes:
                period = 1 if period else _SLOW_PERIOD
            tensors.append(tensor if tensor is trained else replace(tensor, period=period))
        return replace(self, tensors=tuple(tensors))

    def shard(self, rank: int, ranks: int) -> "BankSpec":
        """Return one rank's bank: its rows of every tensor, with the rank added to each name."""
        if ranks == 1:
            return self
        tensors = []
        for tensor in self.tensors:
            rows = tensor.shape[0] if tensor.shape else 1
            first, end = (-(-rows * n // ranks) for n in (rank, rank + 1))
            if end > first:
                shape = (end - first, *tensor.shape[1:]) if tensor.shape else ()
                name = f"rank{rank}.{tensor.name}"
                tensors.append(replace(tensor, name=name, shape=shape, origin=(tensor.name, first)))
        return replace(self, seed=self.seed + (rank << 64), tensors=tuple(tensors), rank=rank)

    def facts(self) -> BankFacts:
        return BankFacts(
            shape=self.shape,
            size_bytes=self.size_bytes,
            tensors=len(self.tensors),
            scale=self.scale,
            device=self.device,
        )
