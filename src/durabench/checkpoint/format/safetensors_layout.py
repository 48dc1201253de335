"""The layout of a safetensors file, and the tensors that it cannot hold.

The file is the length of a JSON header, that header, and then every tensor's elements with no gaps.
The header gives each tensor's dtype, shape and range of bytes. Tensors go by dtype, the widest first,
so that each is aligned to its element's size, and then by name.

Each release of safetensors adds dtypes. So their names and their order are not listed here, but are
read from a tiny file that the installed release writes.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from durabench.checkpoint.format.kinds import (
    SAFETENSORS_LENGTH_BYTES,
    SAFETENSORS_MOST_HEADER_BYTES,
)

_METADATA = "__metadata__"
_HEADER_ALIGNMENT_BYTES = 8


class Layout(NamedTuple):
    """A file that is ready to be written: its header with the length, and the tensors in order."""

    header: bytes
    tensors: list[Tensor]
    size_bytes: int


class _StoredDtype(NamedTuple):
    """What the installed safetensors does with one of torch's dtypes."""

    rank: int
    name: str
    #: How many values one of torch's elements holds. It is two for 4-bit floats.
    values: int


def lay_out(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> Layout:
    """Return the file's layout, or raise if the file would not load back as what was given."""
    if sys.byteorder != "little":
        raise NotImplementedError("On a big-endian machine, use safetensors' own save_file.")
    if not isinstance(tensors, Mapping):
        raise ValueError(f"Give a dict of tensors by name, not a {type(tensors).__name__}.")
    for name, tensor in tensors.items():
        _check(name, tensor)
    _check_memory(tensors)
    dtypes = _stored_dtypes(frozenset(tensor.dtype for tensor in tensors.values()))
    ordered = sorted(tensors.items(), key=lambda item: (dtypes[item[1].dtype].rank, item[0]))

    entries: dict[str, object] = {} if metadata is None else {_METADATA: _checked(metadata)}
    end = 0
    for name, tensor in ordered:
        dtype, shape = dtypes[tensor.dtype], list(tensor.shape)
        if dtype.values != 1:
            if not shape:
                raise ValueError(f"{name!r} is {tensor.dtype}, which needs at least one dimension.")
            shape[-1] *= dtype.values
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": dtype.name, "shape": shape, "data_offsets": (start, end)}
    header = _header(entries)
    return Layout(header, [tensor for _, tensor in ordered], len(header) + end)


def _header(entries: dict[str, object]) -> bytes:
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT_BYTES)
    if len(text) > SAFETENSORS_MOST_HEADER_BYTES:
        raise ValueError(
            f"The names and the metadata take {len(text)} bytes, and safetensors reads at most "
            f"{SAFETENSORS_MOST_HEADER_BYTES}. Save less metadata, or use several files."
        )
    return len(text).to_bytes(SAFETENSORS_LENGTH_BYTES, "little") + text


def _checked(metadata: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"The metadata must be a dict of strings, not a {type(metadata).__name__}.")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"The metadata's keys and values must be strings. Convert {key!r}.")
    return dict(metadata)


def _check(name: object, tensor: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A tensor's name must be a string, and {name!r} is not.")
    if name == _METADATA:
        problem = "is a name that the format keeps for itself. Rename the tensor"
    elif not isinstance(tensor, Tensor):
        problem = f"is a {type(tensor).__name__}, not a tensor. durabench.save takes any object"
    elif tensor.layout is not torch.strided or tensor.is_nested:
        problem = "is sparse or nested. Make it dense, or use durabench.save"
    elif tensor.is_meta:
        problem = "is on the meta device, so it has no values. Leave it out"
    elif type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        problem = f"is a {type(tensor).__name__}. Give a plain tensor, as from full_tensor()"
    else:
        return
    raise ValueError(f"Nothing was saved, because {name!r} {problem}.")


def _check_memory(tensors: Mapping[str, Tensor]) -> None:
    """Refuse tensors that overlap, since they would load as unrelated, and any whose memory is gone."""
    spans = defaultdict[object, list[tuple[int, int, str]]](list)
    for name, tensor in tensors.items():
        if not (count := tensor.numel()):
            continue
        if not tensor.is_contiguous():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            count = 1 + sum((size - 1) * stride for size, stride in steps)
        storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
        end = start + count * tensor.itemsize
        if end > storage.nbytes():
            raise RuntimeError(f"Nothing was saved, because the memory of {name!r} has been freed.")
        spans[storage.device, storage.data_ptr(), storage.nbytes()].append((start, end, name))
    for views in spans.values():
        for (_, end, first), (start, _, second) in pairwise(sorted(views)):
            if start < end:
                raise RuntimeError(
                    f"Nothing was saved, because {first!r} and {second!r} share memory, which "
                    "safetensors cannot record. Leave one out, clone it, or use durabench.save."
                )


@lru_cache(maxsize=16)
def _stored_dtypes(dtypes: frozenset[torch.dtype]) -> dict[torch.dtype, _StoredDtype]:
    for dtype in dtypes:
        try:
            _sample_header([dtype])
        except Exception:
            # The error's type differs between dtypes, and between releases.
            raise ValueError(
                f"The installed safetensors cannot hold {dtype}. Convert it, or use durabench.save."
            ) from None
    header, stored = _sample_header(list(dtypes)), {}
    for dtype in dtypes:
        entry = header[str(dtype)]
        stored[dtype] = _StoredDtype(entry["data_offsets"][0], entry["dtype"], entry["shape"][0])
    return stored


def _sample_header(dtypes: list[torch.dtype]) -> Any:
    """Return the header that safetensors writes for one element of each dtype."""
    # Most jobs never save such a file, so they need not pay for the import.
    from safetensors.torch import save

    data = save({str(dtype): torch.empty(1, dtype=dtype, device="cpu") for dtype in dtypes})
    header_bytes = int.from_bytes(data[:SAFETENSORS_LENGTH_BYTES], "little")
    return json.loads(data[SAFETENSORS_LENGTH_BYTES:][:header_bytes])
