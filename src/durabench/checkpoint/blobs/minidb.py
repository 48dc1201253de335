"""Writes and reads Caffe2's minidb format.

A file is a sequence of records, each a key length, a value length, a key and a ``BlobProto``. A
large tensor is split into chunks, with a record for each.

The format has no footer and no checksum. So the file alone cannot show damage inside a value, or a
cut that falls exactly between two blobs.
"""

import math
import os
import re
import struct
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from torch import Tensor

from durabench.checkpoint.blobs.messages import BlobProto, add_integers
from durabench.checkpoint.blobs.types import Blob, StoredBlob, flattened
from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.files import errors_naming
from durabench.checkpoint.io import memory

CHUNK_ELEMENTS = 1_000_000

_LENGTHS = struct.Struct("<ii")
_LONGEST_STRING_BYTES = 2**31 - 2**20
_CHUNK_SUFFIX = re.compile(rb"#%[0-9]+\Z")
_TENSOR_TYPE, _STRING_TYPE = b"Tensor", b"std::string"
_FLOAT, _STRING = 1, 4
_CPU, _CUDA = 0, 1


class _Coding(NamedTuple):
    """How minidb stores the tensors of one dtype."""

    data_type: int
    field: str
    #: The numpy dtype of the numbers in that field.
    stored_as: str


_CODINGS = {
    torch.float32: _Coding(_FLOAT, "float_data", "float32"),
    torch.int32: _Coding(2, "int32_data", "int32"),
    torch.bool: _Coding(5, "int32_data", "uint8"),
    torch.uint8: _Coding(6, "int32_data", "uint8"),
    torch.int8: _Coding(7, "int32_data", "int8"),
    torch.uint16: _Coding(8, "int32_data", "uint16"),
    torch.int16: _Coding(9, "int32_data", "int16"),
    torch.int64: _Coding(10, "int64_data", "int64"),
    torch.float16: _Coding(12, "int32_data", "uint16"),
    torch.float64: _Coding(13, "double_data", "float64"),
}
_DTYPES = {coding.data_type: dtype for dtype, coding in _CODINGS.items()}


def write(blobs: Mapping[str, Blob], file: BinaryIO) -> None:
    """Write the blobs a chunk at a time, so that no whole tensor is ever copied."""
    for name, blob in blobs.items():
        for key, message in _messages(name, blob):
            value = message.SerializeToString()
            file.write(_LENGTHS.pack(len(key), len(value)) + key)
            file.write(value)


def _messages(text: str, blob: Blob) -> Iterator[tuple[bytes, Any]]:
    name = text.encode()
    if isinstance(blob, bytes):
        if len(blob) > _LONGEST_STRING_BYTES:
            raise ValueError(f"Blob {text!r} is too long for a record. Make it a uint8 tensor.")
        yield name, BlobProto(name=name, type=_STRING_TYPE, content=blob)
        return
    if blob.device.type not in ("cpu", "cuda"):
        raise ValueError(f"minidb has no code for {text!r}'s device, {blob.device}. Use .cpu().")
    flat, coding = flattened(blob), _CODINGS[blob.dtype]
    # An empty tensor gets a chunk too, or it would not come back.
    for number, begin in enumerate(range(0, max(len(flat), 1), CHUNK_ELEMENTS)):
        values = flat[begin : begin + CHUNK_ELEMENTS].cpu().numpy().view(coding.stored_as)
        message = BlobProto(name=name, type=_TENSOR_TYPE)
        part = message.tensor
        part.dims.extend(blob.shape)
        part.data_type, part.name = coding.data_type, name
        part.segment.begin, part.segment.end = begin, begin + len(values)
        part.device_detail.device_type = _CUDA if blob.is_cuda else _CPU
        if blob.is_cuda:
            part.device_detail.index = blob.device.index
        if len(values) and values.dtype.kind == "f":
            little_endian = values.astype(values.dtype.newbyteorder("<"), copy=False)
            getattr(part, coding.field).append(little_endian.tobytes())
        elif len(values):
            add_integers(part, coding.field, values)
        yield b"%s#%%%d" % (name, number), message


def read(path: Path, names: Collection[str] | None = None) -> Iterator[StoredBlob]:
    """Yield each blob once all of its chunks are read. Damage may still be raised after the last."""
    wanted = None if names is None else {name.encode() for name in names}
    with path.open("rb") as file, errors_naming(path):
        file_bytes = os.fstat(file.fileno()).st_size
        try:
            yield from _blobs(_records(file, file_bytes, wanted), file_bytes)
        except (ValueError, DecodeError) as error:
            raise DamagedCheckpointError(f"{path} is damaged, or no minidb: {error}.") from error


def _records(
    file: BinaryIO, file_bytes: int, wanted: set[bytes] | None
) -> Iterator[tuple[bytes, Any]]:
    """Yield the key and the message of each wanted record, and seek past the others."""
    if not file_bytes:
        raise ValueError("it is empty")
    while (offset := file.tell()) < file_bytes:
        lengths = file.read(_LENGTHS.size).ljust(_LENGTHS.size, b"\x7f")
        key_bytes, value_bytes = _LENGTHS.unpack(lengths)
        if offset + _LENGTHS.size + max(key_bytes, 0) + max(value_bytes, 0) > file_bytes:
            raise ValueError(f"the record at byte {offset} is cut short")
        if key_bytes <= 0 or value_bytes <= 0:
            raise ValueError(f"the record at byte {offset} has a length that is not above zero")
        key = file.read(key_bytes)
        if wanted is None or key in wanted or _CHUNK_SUFFIX.sub(b"", key) in wanted:
            yield key, BlobProto.FromString(file.read(value_bytes))
        else:
            file.seek(value_bytes, os.SEEK_CUR)


def _blobs(records: Iterator[tuple[bytes, Any]], file_bytes: int) -> Iterator[StoredBlob]:
    unfinished: dict[str, _TensorAssembly] = {}
    finished: set[str] = set()
    for key, message in records:
        name = _name(key, message)
        if name in finished or (name in unfinished and message.type != _TENSOR_TYPE):
            raise ValueError(f"{name!r} is there twice, or its chunks overlap")
        if message.type == _STRING_TYPE and message.HasField("content"):
            finished.add(name)
            yield name, message.content, "cpu"
        elif message.type == _TENSOR_TYPE and message.HasField("tensor"):
            if name not in unfinished:
                unfinished[name] = _TensorAssembly(name, message.tensor, file_bytes)
            if unfinished[name].add(message.tensor):
                finished.add(name)
                yield unfinished.pop(name).result()
        else:
            raise ValueError(f"{name!r} holds neither a tensor nor a string")
    for name, assembly in unfinished.items():
        raise ValueError(f"chunks of {name!r} are missing, with {assembly.missing} of its elements")


def _name(key: bytes, message: Any) -> str:
    name = _CHUNK_SUFFIX.sub(b"", key) if message.type == _TENSOR_TYPE else key
    if message.HasField("name") and message.name not in (name, key):
        raise ValueError(f"the key {key[:100]!r} holds the blob {message.name[:100]!r}")
    return bytes(message.name or name).decode()


class _TensorAssembly:
    """One tensor, filled from chunks that may come in any order."""

    def __init__(self, name: str, first: Any, file_bytes: int) -> None:
        self._name = name
        self._form = self._shape, data_type, self._device = _form(first)
        self._segments: list[tuple[int, int]] = []
        self.missing = math.prod(self._shape)
        # Each element takes at least one byte of the file. Checking that keeps a damaged shape from
        # exhausting the memory.
        if min(self._shape, default=0) < 0 or self.missing > file_bytes:
            raise ValueError(f"the file is too short for {name!r}, of shape {list(self._shape)}")
        self._tensor: Tensor | None = None
        if data_type == _STRING:
            self._flat: NDArray[Any] = np.empty(self.missing, object)
            return
        if data_type not in _DTYPES:
            raise ValueError(f"{name!r} has the unknown data_type {data_type}")
        try:
            self._tensor = torch.empty(self._shape, dtype=_DTYPES[data_type], device="cpu")
        except RuntimeError as error:
            if self.missing:
                raise
            raise ValueError(f"{name!r} has an impossible shape") from error
        memory.prefer_huge_pages(self._tensor.data_ptr(), self._tensor.nbytes)
        self._flat = self._tensor.view(-1).numpy().view(_CODINGS[self._tensor.dtype].stored_as)

    def add(self, part: Any) -> bool:
        """Copy one chunk into the tensor, and return whether the tensor is now complete."""
        if _form(part) != self._form:
            raise ValueError(f"the chunks of {self._name!r} differ in shape, type or device")
        begin, end = 0, len(self._flat)
        if part.HasField("segment"):
            begin, end = part.segment.begin, part.segment.end
        values = self._values(part)
        if not 0 <= begin <= end <= len(self._flat) or len(values) != end - begin:
            raise ValueError(f"a chunk of {self._name!r} does not fit elements {begin} to {end}")
        self._flat[begin:end] = values
        self._segments.append((begin, end))
        self.missing -= end - begin
        return self.missing <= 0

    def result(self) -> StoredBlob:
        reached = 0
        for begin, end in sorted(self._segments):
            if begin != reached:
                raise ValueError(f"the chunks of {self._name!r} overlap")
            reached = end
        value = self._flat.reshape(self._shape) if self._tensor is None else self._tensor
        return self._name, value, self._device

    def _values(self, part: Any) -> NDArray[Any]:
        if self._tensor is None:
            return np.array(list(part.string_data), object)
        field, dtype = _CODINGS[self._tensor.dtype].field, self._flat.dtype
        if part.HasField("byte_data"):  # Later releases of Caffe2 can put small dtypes here.
            return np.frombuffer(part.byte_data, dtype.newbyteorder("<"))
        if dtype.kind == "f":
            return np.frombuffer(b"".join(getattr(part, field)), dtype.newbyteorder("<"))
        values = np.asarray(getattr(part, field))
        # Bools are checked as bytes. One from torch.empty can hold any byte, and it must load again.
        limits = np.iinfo(dtype)
        if len(values) and not limits.min <= values.min() <= values.max() <= limits.max:
            raise ValueError(f"{self._name!r} has values that {self._tensor.dtype} cannot hold")
        return values


def _form(part: Any) -> tuple[tuple[int, ...], int, str]:
    """Return a chunk's shape, data type and device, which must be the same for the whole tensor."""
    detail = part.device_detail
    device = f"cuda:{detail.index}" if detail.device_type == _CUDA else "cpu"
    return tuple(part.dims), part.data_type if part.HasField("data_type") else _FLOAT, device
