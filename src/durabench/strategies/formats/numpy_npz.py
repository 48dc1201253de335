"""``numpy.savez``, whose CRCs are checked on loading.

Each array is named ``NAME:DTYPE``. A dtype that numpy lacks, such as bfloat16, is stored as its bits.
"""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from durabench.strategies.contract import Layout, State

SUFFIX = ".npz"
LOADER_VERIFIES = True

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check(layout: Layout) -> None:
    """It holds every dtype."""


def write(state: State, file: BinaryIO) -> None:
    arrays: dict[str, Any] = {}
    for name, tensor in state.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        native = dtype in np.sctypeDict and np.dtype(dtype).kind != "V"
        stored = tensor if native else tensor.view(_BITS[tensor.element_size()])
        arrays[f"{name}:{dtype}"] = stored.numpy()
    np.savez(file, **arrays)


def read(path: Path) -> State:
    state = {}
    with np.load(path) as arrays:
        for key in arrays.files:
            name, _, dtype = key.rpartition(":")
            state[name] = torch.from_numpy(arrays[key]).view(getattr(torch, dtype))
    return state
