"""Writes and reads a dict of tensors in Caffe2's minidb format, which has no checksum and no footer.

A dtype that minidb lacks, such as bfloat16, is stored as its bits in float32 words, under the name
``NAME:bits:DTYPE:SHAPE``.
"""

import re
from pathlib import Path
from typing import BinaryIO

import torch

from durabench.checkpoint.blobs import minidb, store, types
from durabench.records.errors import BadInputError
from durabench.strategies.contract import Layout, State

_MARKED = re.compile(r"(.*):bits:([a-z0-9_]+):([0-9,]*)", re.DOTALL)


def check_layout(layout: Layout) -> None:
    for name in layout:
        if not name or _MARKED.fullmatch(name):
            raise BadInputError(
                f"The minidb format cannot hold a tensor named {name!r}. Try --format torch."
            )


def write_tensors(state: State, file: BinaryIO) -> None:
    for name, tensor in state.items():
        minidb.write(_as_blob(name, tensor), file)


def _as_blob(name: str, tensor: torch.Tensor) -> State:
    if tensor.dtype in types.DTYPES:
        return {name: tensor}
    shape = ",".join(map(str, tensor.shape))
    return {f"{name}:bits:{types.dtype_name(tensor.dtype)}:{shape}": types.to_words(tensor)}


def read_tensors(path: Path) -> State:
    state = {}
    for key, tensor in store.load(path).items():
        if marked := _MARKED.fullmatch(key):
            shape = [int(length) for length in marked[3].split(",") if length]
            state[marked[1]] = types.from_words(tensor, marked[2], shape)
        else:
            state[key] = tensor
    return state
