"""``durabench.load``, which reads a checkpoint and verifies its checksums."""

import os
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import torch
from torch import UntypedStorage

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.files import StrPath, errors_naming
from durabench.checkpoint.format import (
    kinds,
    other_formats,
    trees,
    unpickling,
    weights_only_rules,
    zip_metadata,
)
from durabench.checkpoint.format.extraction import Extractor
from durabench.checkpoint.format.kinds import FileKind
from durabench.checkpoint.format.load_into import LoadTargets
from durabench.checkpoint.format.unpickling import MapLocation
from durabench.checkpoint.format.zip_entries import ZipEntry
from durabench.checkpoint.io import locks, memory
from durabench.checkpoint.runtime.collector import collector_paused

#: Storages are read in batches of this size, so the host never has to hold all of a checkpoint that
#: is going to a GPU.
_BATCH_BYTES = 1 << 30
_NAMES_SHOWN = 5


def load(
    path: StrPath,
    map_location: MapLocation = None,
    *,
    into: object = None,
    weights_only: bool | None = None,
) -> Any:
    """Load a file from ``save`` or ``torch.save``, or raise ``DamagedCheckpointError``.

    ``map_location`` and ``weights_only`` are as for ``torch.load``. ``into`` is a nest of dicts,
    lists and tuples. Each tensor in it is filled from the tensor saved at the same position, and
    replaces that tensor in the result. If the file then proves to be damaged, those tensors may be
    partly filled.
    """
    path, weights_only = os.fsdecode(path), weights_only_rules.resolve(weights_only)
    with open(path, "rb") as file, collector_paused(), _explained(path, weights_only):
        locks.note_load(path)
        kind = kinds.identify(path, file)
        if kind is not FileKind.ZIP:
            loaded = other_formats.load(kind, path, file, map_location, weights_only)
            _warn_unchecked(path)
            return _filled(into, loaded)
        extractor = Extractor(path, file)
        zip_metadata.check_readable(extractor, file)
        if not extractor.has_crcs:
            _warn_unchecked(path)
        if zip_metadata.is_torchscript(extractor):
            return _filled(into, _load_torchscript(extractor, file, map_location, weights_only))
        try:
            return _ArchiveLoad(extractor, map_location, weights_only).run(into)
        except unpickling.OverrunError:
            raise extractor.damage("a tensor was saved without all of its memory") from None


def verify(path: StrPath) -> None:
    """Raise ``DamagedCheckpointError`` if the file is damaged. None of its code is run."""
    path = os.fsdecode(path)
    with open(path, "rb") as file, errors_naming(path):
        kind = kinds.identify(path, file)
        if kind is FileKind.ZIP:
            extractor = Extractor(path, file)
            zip_metadata.check_readable(extractor, file)
            extractor.verify()
        else:
            # These kinds have no checksums, so only a load can tell.
            other_formats.load(kind, path, file, "cpu", weights_only=True)


def read_record(path: StrPath, name: str) -> bytes | None:
    """Return one record of a checkpoint, verified, or ``None`` if it was saved without that record."""
    path = os.fsdecode(path)
    with open(path, "rb") as file, errors_naming(path):
        if kinds.identify(path, file) is not FileKind.ZIP:
            return None
        extractor = Extractor(path, file)
        return extractor.read(name) if name in extractor.entries else None


@contextmanager
def _explained(path: str, weights_only: bool) -> Iterator[None]:
    """Make each error of a load name the file, since torch's and pickle's own errors do not."""
    try:
        with errors_naming(path):
            yield
    except Exception as error:
        if weights_only and isinstance(error, pickle.UnpicklingError):
            raise pickle.UnpicklingError(
                f"{path} holds more than weights_only allows. {weights_only_rules.way_out()} "
                f"Torch's reason: {error}"
            ) from None
        if path not in str(error):
            error.add_note(f"This happened while loading {path}.")
        raise


def _load_torchscript(
    extractor: Extractor, file: BinaryIO, map_location: MapLocation, weights_only: bool
) -> Any:
    extractor.verify()
    if weights_only:
        raise ValueError(
            f"{extractor.path} is a TorchScript program, which can run any code. "
            f"{weights_only_rules.way_out()} Or use torch.jit.load."
        )
    file.seek(0)
    return torch.jit.load(file, map_location)  # type: ignore[no-untyped-call]


def _filled(into: object, loaded: Any) -> Any:
    return loaded if into is None else LoadTargets(into, loaded, {}).fill(loaded)


def _warn_unchecked(path: str) -> None:
    warnings.warn(f"{path} was saved without checksums, so damage would go unseen.", stacklevel=3)


class _ArchiveLoad:
    """One load of a zip checkpoint. It reads the storages in batches as the unpickler asks for them."""

    def __init__(self, extractor: Extractor, map_location: MapLocation, weights_only: bool) -> None:
        self._extractor = extractor
        self._map_location = map_location
        self._move = unpickling.mover(map_location)
        self._weights_only = weights_only
        self._pickled = extractor.read("data.pkl")
        self._swap = zip_metadata.needs_byte_swap(extractor)
        self._order = [each for each in extractor.entries.values() if each.name.startswith("data/")]
        self._unread = {entry.name: index for index, entry in enumerate(self._order)}
        self._ready: dict[str, UntypedStorage] = {}
        self._in_place: dict[str, UntypedStorage] = {}
        self._not_moved: set[str] = set()

    def run(self, into: object) -> Any:
        targets = None
        if into is not None:
            targets = LoadTargets(into, *self._outline())
            self._in_place, self._not_moved = targets.storages, targets.records
        try:
            loaded = unpickling.unpickle(
                self._pickled, self._supply, self._map_location, self._weights_only
            )
            unpickling.check_sparse_tensors()
        finally:
            unpickling.forget_sparse_tensors()
        self._check_the_rest()
        return targets.fill(loaded) if targets else loaded

    def _supply(
        self, name: str, size_bytes: int, dtype: torch.dtype, origin: str
    ) -> UntypedStorage:
        """Give the unpickler the verified storage of one record, on the device where it belongs."""
        self._check_size(name, size_bytes)
        if name in self._unread:
            self._read_batch(self._unread[name])
        # Only an empty storage is ever asked for twice, under two dtypes.
        storage = self._ready.pop(name) if size_bytes else memory.new_storage(0)
        if self._swap:
            storage.byteswap(dtype)  # type: ignore[no-untyped-call]
        target = self._in_place.get(name)
        if target is not None:
            return target if target is storage else target.copy_(storage)
        return storage if name in self._not_moved else self._move(storage, origin)

    def _check_size(self, name: str, size_bytes: int) -> None:
        entry = self._extractor.entries.get(name)
        if entry is None or entry.size_bytes != size_bytes:
            raise self._damage([name], "missing, or of the wrong size")

    def _read_batch(self, first: int) -> None:
        wanted, total_bytes = list[tuple[ZipEntry, int | None]](), 0
        for index in range(first, len(self._order)):
            entry = self._order[index]
            total_bytes += entry.size_bytes
            if wanted and (total_bytes > _BATCH_BYTES or entry.name not in self._unread):
                break
            del self._unread[entry.name]
            storage = self._ready[entry.name] = self._storage_for(entry)
            wanted.append((entry, storage.data_ptr()))
        self._extract(wanted)

    def _storage_for(self, entry: ZipEntry) -> UntypedStorage:
        """Return the storage to read a record into: the caller's own if it fits, or else a new one.

        A new one comes from torch's allocator, so each tensor can be resized, shared and freed
        alone.
        """
        target = self._in_place.get(entry.name)
        if (
            target is not None
            and target.device.type == "cpu"
            and target.nbytes() == entry.size_bytes
        ):
            return target
        storage = memory.new_storage(entry.size_bytes)
        memory.prefer_huge_pages(storage.data_ptr(), entry.size_bytes)
        return storage

    def _check_the_rest(self) -> None:
        """Verify the records that the unpickler did not ask for."""
        self._extract(
            [
                (entry, None)
                for name, entry in self._extractor.entries.items()
                if name in self._unread or not (name.startswith("data/") or name == "data.pkl")
            ]
        )

    def _extract(self, wanted: Sequence[tuple[ZipEntry, int | None]]) -> None:
        if damaged := self._extractor.extract(wanted):
            raise self._damage([entry.name for entry in damaged], "not as saved, by the checksum")

    def _outline(self) -> tuple[Any, dict[int, str]]:
        """Unpickle the object without reading its tensors. Also return the record name of each storage."""
        storages: list[tuple[UntypedStorage, str]] = []

        def supply(name: str, size_bytes: int, *_: object) -> UntypedStorage:
            # This storage is never touched, so it takes no memory. The ``meta`` device would not do,
            # because some kinds of tensor cannot be on it.
            storages.append((memory.new_storage(size_bytes), name))
            return storages[-1][0]

        try:
            outline = unpickling.unpickle(self._pickled, supply, "cpu", self._weights_only)
        finally:
            unpickling.forget_sparse_tensors()
        return outline, {storage._cdata: name for storage, name in storages}

    def _damage(self, records: list[str], how: str) -> DamagedCheckpointError:
        """Return the error for these damaged records, with the names of their tensors if possible."""
        damaged, names = set(records), []
        # The names only improve the message, so a failure to find them must not hide the damage.
        with suppress(Exception):
            outline, behind = self._outline()
            for place, tensor in trees.tensors(outline):
                if damaged.intersection(map(behind.get, trees.storage_identities(tensor))):
                    names.append(trees.name(place))
        kind, shown = ("tensor", names) if names else ("record", records)
        more = f" and {len(shown) - _NAMES_SHOWN} more" if len(shown) > _NAMES_SHOWN else ""
        subject = f"{kind}s {', '.join(shown[:_NAMES_SHOWN])}{more} are"
        subject = subject if len(shown) > 1 else f"{kind} {shown[0]} is"
        return self._extractor.damage(f"{subject} {how}", tuple(names))
