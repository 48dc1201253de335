"""Saves and loads blobs, in a file format that is chosen by its ``db_type``."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from durabench.checkpoint.blobs import minidb, torch_zip
from durabench.checkpoint.blobs.types import Blob, StoredBlob, as_blob
from durabench.checkpoint.files import StrPath, absolute
from durabench.checkpoint.io.replace import replacing

_Write = Callable[[Mapping[str, Blob], BinaryIO], None]
_Read = Callable[[Path, Collection[str] | None], Iterable[StoredBlob]]


@dataclass(frozen=True)
class DbType:
    """One file format for blobs: how to save it durably, and how to read it."""

    save: Callable[[Mapping[str, Blob], Path], None]
    read: _Read
    #: Whether ``read`` notices any change to the file.
    checksummed: bool = False


def _save_durably(write: _Write, blobs: Mapping[str, Blob], path: Path) -> None:
    with replacing(path) as file:
        write(blobs, file)


_TYPES = {
    "minidb": DbType(partial(_save_durably, minidb.write), minidb.read),
    "torch": DbType(torch_zip.save, torch_zip.read, checksummed=True),
}


def register(db_type: str, write: _Write, read: _Read) -> None:
    """Add a file format. Its saves are as durable as those of the built-in formats.

    ``write(blobs, file)`` fills a binary file that is already open. ``read(path, names)`` yields
    ``(name, blob, device it was saved from)`` for at least those names, or for all if ``None``.
    """
    if db_type in _TYPES:
        raise ValueError(f"There is already a db_type {db_type!r}. Choose another name.")
    _TYPES[db_type] = DbType(partial(_save_durably, write), read)


def db_types() -> list[str]:
    return list(_TYPES)


def find_type(db_type: str) -> DbType:
    if db_type not in _TYPES:
        raise ValueError(f"Unknown db_type {db_type!r}. Choose from {', '.join(_TYPES)}.")
    return _TYPES[db_type]


def save(blobs: Mapping[str, object], db: StrPath, db_type: str = "minidb") -> None:
    """Replace the file ``db``, and return once it is on stable storage."""
    kind = find_type(db_type)
    checked = {name: as_blob(name, value) for name, value in blobs.items()}
    if not checked:
        raise ValueError(
            "There are no blobs to save, and an empty file would look like a torn one."
        )
    kind.save(checked, absolute(db))


def load(
    db: StrPath,
    names: Iterable[str] | None = None,
    db_type: str = "minidb",
    keep_device: bool = False,
    device: torch.device | str = "cpu",
) -> dict[str, Any]:
    """Return the blobs with those names, or all of them.

    Tensors go to ``device`` or, with ``keep_device``, to the device that they were saved from.
    """
    kind, device = find_type(db_type), torch.device(device)
    wanted = None if names is None else dict.fromkeys([names] if isinstance(names, str) else names)
    blobs: dict[str, Any] = {}
    for name, blob, origin in kind.read(Path(db), wanted):
        if wanted is not None and name not in wanted:
            continue
        if isinstance(blob, Tensor):
            blob = blob.to(_original_device(origin, name, db) if keep_device else device)
        blobs[name] = blob
    if wanted is None:
        return blobs
    if missing := [name for name in wanted if name not in blobs]:
        raise KeyError(f"{db} has no blob named {', '.join(map(repr, missing))}.")
    return {name: blobs[name] for name in wanted}


def _original_device(origin: str, name: str, db: StrPath) -> torch.device:
    """Return the device that a tensor was saved from, or raise if this machine lacks it."""
    kind, _, index = origin.partition(":")
    if kind == "cuda" and int(index or 0) not in range(torch.cuda.device_count()):
        raise RuntimeError(
            f"{name!r} in {db} was saved from {origin}, which this machine does not have. "
            "Load it to a device of your choice, without keep_device."
        )
    return torch.device(origin)
