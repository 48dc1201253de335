"""The tensors that a loader returned, trained on in place as a resumed job may train them.

They may still map the checkpoint's file. A save that overwrites that file then pulls them from under
the job, and a shared mapping lets the training change the checkpoint.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch

from durabench.banks.bank import ChangingTensors
from durabench.banks.fingerprint import raw_bytes
from durabench.banks.spec import BankSpec, TensorSpec
from durabench.system.linux.kernel_files import text_or_empty


class LoadedBank(ChangingTensors):
    """A bank at step 0 whose memory is the loader's, wherever training can write to that."""

    def __init__(self, spec: BankSpec, loaded: object) -> None:
        if not isinstance(loaded, Mapping) or loaded.keys() != spec.layout.keys():
            raise ValueError("load did not return the tensors that were saved")
        super().__init__(spec)
        self._tensors.update(loaded)
        self._copied = False

    def _xor(self, key: Callable[[TensorSpec], int]) -> None:
        if not self._copied:
            self._copy_what_cannot_be_written()
        for tensor in reversed(self.spec.tensors):
            data, word = raw_bytes(self._tensors[tensor.name]), key(tensor)
            whole_bytes = len(data) // 8 * 8
            words, tail = data[:whole_bytes].view(np.uint64), data[whole_bytes:]
            words ^= np.uint64(word)
            tail ^= np.frombuffer(word.to_bytes(8, "little"), np.uint8)[: len(tail)]

    def _copy_what_cannot_be_written(self) -> None:
        """A job must copy a tensor that is mapped read-only before it trains, so this one does."""
        writable = _writable_addresses()
        for name, tensor in self._tensors.items():
            in_place = tensor.is_cpu and tensor.is_contiguous()
            if not (in_place and any(tensor.data_ptr() in span for span in writable)):
                copy = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
                self._tensors[name] = copy
        self._copied = True


def _writable_addresses() -> list[range]:
    mappings = (line.split()[:2] for line in text_or_empty(Path("/proc/self/maps")).splitlines())
    return [
        range(*(int(address, 16) for address in span.split("-")))
        for span, permissions in mappings
        if "w" in permissions
    ]
