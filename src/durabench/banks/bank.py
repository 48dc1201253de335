"""A bank's tensors in memory, which are changed in place from one step to another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from durabench.banks import values
from durabench.banks.checkpoints import read_tensors
from durabench.banks.keys import poison_key, tensor_key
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


class ChangingTensors(ABC):
    """The tensors of a bank at one step, starting at step 0, wherever their memory comes from."""

    def __init__(self, spec: BankSpec) -> None:
        self.spec = spec
        self.step = 0
        self._tensors: dict[str, torch.Tensor] = {}

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """A new dict that holds the live tensors."""
        return {tensor.name: self._tensors[tensor.name] for tensor in self.spec.tensors}

    def advance(self, step: int) -> None:
        """Change the tensors to their values at any step, in one pass over the memory."""
        if step != self.step:
            self._xor(lambda tensor: tensor_key(tensor, self.step) ^ tensor_key(tensor, step))
            self.step = step

    @contextmanager
    def poisoned(self) -> Iterator[None]:
        """Give every tensor values that belong to no step, for the block.

        This stands for training that goes on during a background save. A saver that did not copy
        the tensors first then writes values that the judge can recognize as wrong.
        """
        self._xor(lambda tensor: poison_key(tensor.dtype))
        try:
            yield
        finally:
            self._xor(lambda tensor: poison_key(tensor.dtype))

    @abstractmethod
    def _xor(self, key: Callable[[TensorSpec], int]) -> None:
        """XOR each tensor's words with its key.

        Go from the last tensor to the first. A saver that is already reading started at the first, so
        this reaches tensors that it has not read yet.
        """


class Bank(ChangingTensors):
    """A bank in memory of its own. Each tensor has its own storage."""

    def __init__(self, spec: BankSpec) -> None:
        super().__init__(spec)
        length = _ALIGNMENT_BYTES + sum(map(_padded_bytes, spec.tensors))
        self._memory = values.allocate(length)
        # Tensors that share their keys lie together, so a step is as fast for many tensors as for
        # few. Each region is listed under its first tensor.
        self._regions: dict[TensorSpec, values.Words] = {}
        self._lay_out()
        if spec.source:
            self._read(spec.source)

    def _xor(self, key: Callable[[TensorSpec], int]) -> None:
        for tensor, words in reversed(self._regions.items()):
            words ^= np.uint64(key(tensor))

    def _lay_out(self) -> None:
        words = np.frombuffer(self._memory, np.uint64)
        random = np.random.default_rng(self.spec.seed)
        alike: dict[tuple[torch.dtype, int], list[TensorSpec]] = {}
        for tensor in self.spec.tensors:
            alike.setdefault((tensor.dtype, tensor.period), []).append(tensor)
        end = _ALIGNMENT_BYTES
        for tensors in alike.values():
            region_start = end
            for tensor in tensors:
                start, end = end, end + _padded_bytes(tensor)
                self._tensors[tensor.name] = self._view(tensor, start)
                if not self.spec.source:
                    values.fill(words[start // 8 : end // 8], tensor, random)
            self._regions[tensors[0]] = words[region_start // 8 : end // 8]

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
