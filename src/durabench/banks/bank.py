"""A bank's tensors in memory, which are changed in place from one step to another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from durabench.banks import values
from durabench.banks.checkpoints import read_tensors
from durabench.banks.keys import poison_key, step_key
from durabench.banks.real.stored import StoredTensor
from durabench.banks.spec import BankSpec, TensorSpec
from durabench.checkpoint.io.memory import round_up
from durabench.records.errors import BadInputError

# This is what torch's own allocator guarantees. A larger alignment would give a writer that uses
# direct I/O an advantage that real tensors do not.
_ALIGNMENT_BYTES = 64


def _padded_bytes(tensor: TensorSpec) -> int:
    return round_up(tensor.size_bytes, _ALIGNMENT_BYTES)


def _has_rows_for(real: StoredTensor, first_row: int, tensor: TensorSpec) -> bool:
    if real.dtype != tensor.dtype or real.shape[1:] != tensor.shape[1:]:
        return False
    if not (real.shape and tensor.shape):
        return real.shape == tensor.shape
    return first_row + tensor.shape[0] <= real.shape[0]


class Bank:
    """The tensors of a bank at one step, starting at step 0. Each tensor has a storage of its own."""

    def __init__(self, spec: BankSpec) -> None:
        self.spec = spec
        self.step = 0
        length = _ALIGNMENT_BYTES + sum(map(_padded_bytes, spec.tensors))
        self._memory = values.allocate(length)
        # Tensors of one dtype lie together, so a step is as fast for many tensors as for few.
        self._regions: dict[torch.dtype, values.Words] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._lay_out()
        if spec.source:
            self._read(spec.source)

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """A new dict that holds the live tensors."""
        return {tensor.name: self._tensors[tensor.name] for tensor in self.spec.tensors}

    def advance(self, step: int) -> None:
        """Change the tensors to their values at any step, in one pass over the memory."""
        if step != self.step:
            self._xor(lambda dtype: step_key(dtype, self.step) ^ step_key(dtype, step))
            self.step = step

    @contextmanager
    def poisoned(self) -> Iterator[None]:
        """Give every tensor values that belong to no step, for the block.

        This stands for training that goes on during a background save. A saver that did not copy
        the tensors first then writes values that the judge can recognize as wrong.
        """
        self._xor(poison_key)
        try:
            yield
        finally:
            self._xor(poison_key)

    def _xor(self, key: Callable[[torch.dtype], int]) -> None:
        # Go from the last region to the first. A saver that is already reading started at the first,
        # so this reaches tensors that it has not read yet.
        for dtype, words in reversed(self._regions.items()):
            words ^= np.uint64(key(dtype))

    def _lay_out(self) -> None:
        words = np.frombuffer(self._memory, np.uint64)
        random = np.random.default_rng(self.spec.seed)
        end = _ALIGNMENT_BYTES
        for dtype in dict.fromkeys(tensor.dtype for tensor in self.spec.tensors):
            region_start = end
            for tensor in self.spec.tensors:
                if tensor.dtype is not dtype:
                    continue
                start, end = end, end + _padded_bytes(tensor)
                self._tensors[tensor.name] = self._view(tensor, start)
                if not self.spec.source:
                    values.fill(words[start // 8 : end // 8], tensor, random)
            self._regions[dtype] = words[region_start // 8 : end // 8]

    def _read(self, source: Path) -> None:
        """Copy the values of step 0 from a real checkpoint."""
        stored = read_tensors(source)
        for tensor in self.spec.tensors:
            name, first_row = tensor.origin or (tensor.name, 0)
            real = stored.get(name)
            if real is None or not _has_rows_for(real, first_row, tensor):
                raise BadInputError(
                    f"{source} changed during the run, and no longer holds {name} as it did. "
                    "Give a copy that no job is writing."
                )
            real.copy_rows(first_row, self._tensors[tensor.name])

    def _view(self, tensor: TensorSpec, offset: int) -> torch.Tensor:
        if not tensor.size_bytes:
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        count = tensor.size_bytes // tensor.dtype.itemsize
        flat = torch.frombuffer(self._memory, dtype=tensor.dtype, count=count, offset=offset)
        return flat.view(tensor.shape).detach()
