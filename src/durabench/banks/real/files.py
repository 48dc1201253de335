"""Reads one file of tensors. Its first bytes tell its format, since names and suffixes vary."""

from collections.abc import Callable
from pathlib import Path

from durabench.banks.real.problems import OtherFormatError, reading
from durabench.banks.real.safetensors_files import read_safetensors
from durabench.banks.real.spans import Span
from durabench.banks.real.stored import Contents
from durabench.banks.real.torch_files import LEGACY_MAGICS, read_legacy, read_zip
from durabench.checkpoint.format.archive import LOCAL_SIGNATURE
from durabench.checkpoint.format.kinds import SAFETENSORS_LENGTH_BYTES
from durabench.records.errors import BadInputError

_HEAD_BYTES = 64
_LFS_POINTER = b"version https://git-lfs"
#: The first bytes of gzip, xz and zstd.
_COMPRESSED = (b"\x1f\x8b\x08", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd")


def _reader_for(span: Span) -> Callable[[Span], Contents]:
    with span.open() as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        raise BadInputError("it is empty")
    if head.startswith(_LFS_POINTER):
        raise BadInputError("it is a Git LFS pointer, whose data `git lfs pull` would fetch")
    if head.startswith(LOCAL_SIGNATURE):
        return read_zip
    if any(magic in head for magic in LEGACY_MAGICS):
        return read_legacy
    # The length of a safetensors header is small, so its last byte is zero.
    if head[SAFETENSORS_LENGTH_BYTES - 1 :].startswith(b"\0{"):
        return read_safetensors
    if head.startswith(_COMPRESSED):
        raise BadInputError("it is compressed, and must be unpacked first")
    raise OtherFormatError("it was written by neither torch.save nor safetensors")


def is_foreign(path: Path) -> bool:
    """Say whether a file can be opened, and is in none of the formats that are read here."""
    try:
        if path.is_file():
            _reader_for(Span.of(path))
    except (BadInputError, OSError) as error:
        return isinstance(error, OtherFormatError)
    return False


def read_file(path: Path) -> Contents:
    with reading(path):
        span = Span.of(path)
        # Opening a pipe would wait for a writer.
        if not path.is_file():
            raise BadInputError("it is not a regular file")
        contents = _reader_for(span)(span)
    contents.file_bytes = span.length
    return contents
