"""Tells what kind of file a load was given, so that a healthy one is never called damaged."""

import enum
import json
import os
import pickle
import pickletools
import tarfile
from collections import deque
from typing import BinaryIO

import torch

from durabench.checkpoint.errors import DamagedCheckpointError, NotACheckpointError
from durabench.checkpoint.format.archive import LOCAL_SIGNATURE

#: ``torch.save`` starts the old format with this number, in whichever pickle protocol it was given.
_OLD_MAGICS = tuple(
    pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1)
)
_TAR_MEMBERS = {"pickle", "tensors", "storages"}
#: A safetensors file starts with the length of its JSON header, in this many bytes.
SAFETENSORS_LENGTH_BYTES = 8
#: The format itself limits that header to this size.
SAFETENSORS_MOST_HEADER_BYTES = 100_000_000
_WEB_PAGE = "a web page, as a failed download leaves. Download the file again"
#: The first bytes of files that people mistake for checkpoints, and what to say about each.
_OTHERS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"\x1f\x8b\x08": "compressed with gzip. Unpack it first",
    b"\xfd7zXZ\0": "compressed with xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\x93NUMPY": "a numpy array. Read it with numpy.load",
    b"\x89HDF\r\n": "an HDF5 file. Read it with h5py",
    b"<!DOCTYPE html": _WEB_PAGE,
    b"<!doctype html": _WEB_PAGE,
    b"<html": _WEB_PAGE,
    b"GGUF": "a GGUF file. Read it with the gguf package",
}


class FileKind(enum.Enum):
    """The kinds of file that ``torch.load`` reads."""

    #: What ``torch.save`` has written since torch 1.6. A TorchScript program is a zip too.
    ZIP = enum.auto()
    #: What ``torch.save`` wrote before that: five pickles, and then the storages.
    PICKLES = enum.auto()
    #: What the very first releases of torch wrote.
    TAR = enum.auto()
    SAFETENSORS = enum.auto()


def identify(path: str, file: BinaryIO) -> FileKind:
    """Return the kind of the file, without running any of it.

    Raise ``NotACheckpointError`` for a file that is plainly something else, and otherwise
    ``DamagedCheckpointError``.
    """
    size_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(tarfile.BLOCKSIZE)
    if start.startswith(LOCAL_SIGNATURE):
        return FileKind.ZIP
    if start.startswith(_OLD_MAGICS):
        return FileKind.PICKLES
    if _safetensors_bytes(start, file) == size_bytes:
        return FileKind.SAFETENSORS
    if members := _tar_members(file):
        if members >= _TAR_MEMBERS:
            return FileKind.TAR
        if members.isdisjoint({*_TAR_MEMBERS, "sys_info"}):
            raise not_a_checkpoint(path, "a tar archive of other files. Unpack it first")
    if start.startswith(pickle.PROTO) and end_of_pickles(file, 1) == size_bytes:
        raise not_a_checkpoint(path, "a plain pickle. If you trust it, read it with pickle.load")
    for magic, what in _OTHERS.items():
        if start.startswith(magic):
            raise not_a_checkpoint(path, what)
    cause = "cut short, torn, or not a checkpoint" if start else "empty"
    raise DamagedCheckpointError(f"{path} is damaged: it is {cause}.")


def not_a_checkpoint(path: str, what: str) -> NotACheckpointError:
    return NotACheckpointError(f"{path} is not a torch checkpoint: it is {what}.")


def end_of_pickles(file: BinaryIO, count: int) -> int | None:
    """Return the offset after the file's first ``count`` pickles, or ``None`` if one is not whole."""
    file.seek(0)
    try:
        for _ in range(count):
            deque(pickletools.genops(file), maxlen=0)
    except (ValueError, MemoryError, OverflowError):
        # A damaged length can ask for more memory than there is.
        return None
    return file.tell()


def _safetensors_bytes(start: bytes, file: BinaryIO) -> int | None:
    """Return the size that the file has by its safetensors header, or ``None`` if it has none."""
    header_bytes = int.from_bytes(start[:SAFETENSORS_LENGTH_BYTES], "little")
    if (
        not start.startswith(b"{", SAFETENSORS_LENGTH_BYTES)
        or header_bytes > SAFETENSORS_MOST_HEADER_BYTES
    ):
        return None
    file.seek(SAFETENSORS_LENGTH_BYTES)
    try:
        header = json.loads(file.read(header_bytes))
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
        return SAFETENSORS_LENGTH_BYTES + header_bytes + int(max(ends, default=0))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None


def _tar_members(file: BinaryIO) -> set[str]:
    """Return the names in a tar archive. There are none if it is cut short, or is no tar."""
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            return set(tar.getnames())
    except tarfile.TarError:
        return set()
