"""The file operations that these savers use. The oracle puts a model of a disk in this module's place."""

import io
import os
import shutil
from pathlib import Path

import torch


def pack(state: dict[str, torch.Tensor]) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def unpack(data: bytes) -> dict[str, torch.Tensor]:
    return torch.load(io.BytesIO(data))


def names(folder: Path) -> list[str]:
    return sorted(os.listdir(folder))


def read(path: Path) -> bytes:
    return path.read_bytes()


def write(path: Path, data: bytes) -> None:
    path.write_bytes(data)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def mkdir(path: Path) -> None:
    path.mkdir()


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)


def delete(path: Path) -> None:
    """Remove a file, or a folder with all that is in it. A name that is not there is no error."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
