"""The safetensors format, read by its own library. It has no checksum.

The library can only write a file that it then renames, or return all the bytes at the cost of two more
banks of memory. So the header is written here, and the tensors follow straight from their memory.
"""

import json
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors.torch import load_file

from durabench.records.errors import BadInputError
from durabench.strategies.contract import Layout, State

SUFFIX = ".safetensors"
LOADER_VERIFIES = False

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def check(layout: Layout) -> None:
    for name, (dtype, _) in layout.items():
        if dtype not in _DTYPES:
            raise BadInputError(
                f"The safetensors format cannot hold {name}, which is {dtype}. Try --format torch."
            )


def write(state: State, file: BinaryIO) -> None:
    # Widest first, as the library has it, keeps every tensor aligned.
    names = sorted(state, key=lambda name: -state[name].element_size())
    entries, end = {}, 0
    for name in names:
        tensor = state[name]
        start, end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    for name in names:
        if state[name].numel():
            file.write(state[name].contiguous().reshape(-1).view(torch.uint8).numpy().data)


def read(path: Path) -> State:
    return load_file(path)
