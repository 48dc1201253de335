"""Reads one file of tensors. Its first bytes tell its format, since names and suffixes vary."""

from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from durabench.banks.real.problems import reading
from durabench.banks.real.spans import Span
from durabench.banks.real.stored import Contents, Piece, StoredTensor, bits, whole
from durabench.banks.real.torch_files import LEGACY_MAGIC, ZIP_MAGIC, read_legacy, read_zip
from durabench.records.errors import BadInputError

_HEAD_BYTES = 64
_LFS_POINTER = b"version https://git-lfs"
#: A safetensors file starts with the length of its JSON header, in this many bytes.
_LENGTH_BYTES = 8


def _pieces(tensor: torch.Tensor) -> list[Piece]:
    return whole(bits(tensor))


def _read_safetensors(path: Path) -> Contents:
    try:
        with safe_open(path, "pt") as file:
            # The library maps the file, so this reads none of the data.
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise BadInputError(
            f"it is cut short or damaged, or needs a newer safetensors ({error})"
        ) from None
    return Contents(
        [StoredTensor(n, t.dtype, tuple(t.shape), partial(_pieces, t)) for n, t in tensors.items()]
    )


def _read(span: Span) -> Contents:
    with span.open() as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        raise BadInputError("it is empty")
    if head.startswith(_LFS_POINTER):
        raise BadInputError("it is a Git LFS pointer, whose data `git lfs pull` would fetch")
    if head.startswith(ZIP_MAGIC):
        return read_zip(span)
    if LEGACY_MAGIC in head:
        return read_legacy(span)
    if head[_LENGTH_BYTES:].startswith(b"{"):
        return _read_safetensors(span.path)
    raise BadInputError("it was written by neither torch.save nor safetensors")


def read_file(path: Path) -> Contents:
    with reading(path):
        span = Span.of(path)
        # Opening a pipe would wait for a writer.
        if not path.is_file():
            raise BadInputError("it is not a regular file")
        contents = _read(span)
    contents.file_bytes = span.length
    return contents
