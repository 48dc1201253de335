"""Stores blobs as a dict with ``durabench.save``. The file has checksums, and ``torch.load`` reads it."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from durabench.checkpoint import reader, writer
from durabench.checkpoint.blobs.types import Blob, StoredBlob


def save(blobs: Mapping[str, Blob], path: Path) -> None:
    contents: dict[str, Blob | None] = {}
    storages: set[int] = set()
    for name, blob in blobs.items():
        if isinstance(blob, bytes):
            # Empty bytes are saved as None, because they pickle as a call that weights_only refuses.
            contents[name] = blob or None
            continue
        # A view is cloned, or its whole storage would be saved and it would load tied to other
        # views.
        storage = blob.untyped_storage()
        alone = storage.nbytes() == blob.nbytes and storage._cdata not in storages
        storages.add(storage._cdata)
        dense = alone and blob.is_contiguous()
        contents[name] = blob if dense else blob.clone(memory_format=torch.contiguous_format)
    writer.save(contents, path)


def read(path: Path, names: Collection[str] | None) -> Iterator[StoredBlob]:
    origins: dict[int, str] = {}

    def stay(storage: UntypedStorage, origin: str) -> UntypedStorage:
        origins[storage._cdata] = origin
        return storage

    contents = reader.load(path, stay, weights_only=True)
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds no dict of blobs. Read it with durabench.load.")
    for name in list(contents):
        blob = contents.pop(name)
        if isinstance(blob, Tensor):
            yield name, blob, origins[blob.untyped_storage()._cdata]
        elif isinstance(blob, bytes | None):
            yield name, blob or b"", "cpu"
        else:
            raise ValueError(f"{name!r} in {path} is no blob. Read it with durabench.load.")
