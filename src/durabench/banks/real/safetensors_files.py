"""Reads a safetensors file: the length of a JSON header, that header, and then each tensor's bytes.

The library maps a whole file for writing, which Linux refuses if the file is larger than memory.
Such a file must still be described, so that the user learns its size and what would fit.
"""

import json
from functools import partial
from typing import Any

from durabench.banks.real.spans import Span
from durabench.banks.real.stored import Contents, Piece, StoredTensor, carrier, dtype_named, whole
from durabench.checkpoint.format.kinds import (
    SAFETENSORS_LENGTH_BYTES,
    SAFETENSORS_MOST_HEADER_BYTES,
)
from durabench.records.errors import BadInputError

#: These are names, because older releases of torch lack some of the dtypes.
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


def _pieces(data: Span, element: Any, shape: tuple[int, ...]) -> list[Piece]:
    return whole(data.mapped().view(element).reshape(shape))


def _tensor(name: str, entry: dict[str, Any], data: Span) -> StoredTensor:
    dtype, shape = dtype_named(_DTYPES.get(entry["dtype"], entry["dtype"])), entry["shape"]
    if entry["dtype"] == "F4":
        # The format counts 4-bit values, where torch counts pairs.
        shape[-1] //= 2
    pieces = partial(_pieces, data, carrier(dtype).newbyteorder("<"), tuple(shape))
    tensor = StoredTensor(name, dtype, tuple(shape), pieces)
    if tensor.size_bytes != data.length:
        raise BadInputError(f"it is damaged: the shape of {name} does not fit its bytes")
    return tensor


def read_safetensors(span: Span) -> Contents:
    with span.open() as file:
        header = span.part(
            SAFETENSORS_LENGTH_BYTES, int.from_bytes(file.read(SAFETENSORS_LENGTH_BYTES), "little")
        )
        if header.length > SAFETENSORS_MOST_HEADER_BYTES:
            raise BadInputError("it is damaged: its header is longer than the format allows")
        entries = json.loads(file.read(header.length))
    entries.pop("__metadata__", None)
    contents = Contents()
    for name, entry in sorted(entries.items()):
        start, end = entry["data_offsets"]
        data = span.part(SAFETENSORS_LENGTH_BYTES + header.length + start, end - start)
        contents.tensors.append(_tensor(name, entry, data))
    return contents
