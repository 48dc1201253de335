"""``torch.save`` and ``torch.load``. The file has CRCs, but the loader does not check them."""

from pathlib import Path
from typing import BinaryIO

import torch

# torch.save and torch.load import this on first use, which would be anew in every forked child.
import torch.utils.serialization

from durabench.strategies.contract import Layout, State

SUFFIX = ".pt"
LOADER_VERIFIES = False


def check(layout: Layout) -> None:
    """It holds every dtype."""


def write(state: State, file: BinaryIO) -> None:
    torch.save(state, file)


def read(path: Path) -> State:
    state: State = torch.load(path, weights_only=True)
    return state
