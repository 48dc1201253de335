"""``durabench.load``, which reads a checkpoint and verifies its checksums."""

import os
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO

import torch
from torch import UntypedStorage

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.files import PathOrFile, StrPath, errors_naming, given_file, is_path
from durabench.checkpoint.format import (
    kinds,
    mapping,
    other_formats,
    pickle_record,
    trees,
    unpickling,
    weights_only_rules,
    zip_metadata,
)
from durabench.checkpoint.format.extraction import Extractor
from durabench.checkpoint.format.kinds import FileKind
from durabench.checkpoint.format.load_into import LoadTargets
from durabench.checkpoint.format.unpickling import LoadOptions, MapLocation
from durabench.checkpoint.format.zip_entries import ZipEntry
from durabench.checkpoint.io import file_objects, locks, memory
from durabench.checkpoint.runtime.collector import collector_paused

#: Storages are read in batches of this size, so the host never has to hold all of a checkpoint that
#: is going to a GPU.
_BATCH_BYTES = 1 << 30
_NAMES_SHOWN = 5


def load(
    f: PathOrFile | None = None,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    into: object = None,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    path: PathOrFile | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Load a file from ``save`` or ``torch.save``, or raise ``DamagedCheckpointError``.

    The arguments are those of ``torch.load``, and ``path`` is another name for ``f``. ``into`` is a
    nest of dicts, lists and tuples. Each tensor in it is filled from the tensor saved at the same
    position, and replaces that tensor in the result. If the file then proves to be damaged, those
    tensors may be partly filled.
    """
    source = given_file(f, path)
    weights_only = weights_only_rules.resolve_with_module(weights_only, pickle_module)
    options = LoadOptions(map_location, weights_only, pickle_module, pickle_load_args)
    unpickling.check_arguments(options)
    if is_path(source):
        name = os.fsdecode(source)
        with open(name, "rb") as file, collector_paused(), _explained(name, weights_only):
            locks.note_load(name)
            return _load_kind(kinds.identify(name, file), name, file, options, into, mmap)
    if mmap:
        raise ValueError("mmap=True needs a path. Give one in the place of the file object.")
    name = file_objects.name_of(source)
    with file_objects.reading(source) as file, collector_paused(), _explained(name, weights_only):
        kind = kinds.identify(name, file)
        if kind is FileKind.SAFETENSORS:
            raise kinds.not_a_checkpoint(name, "a safetensors file. Load it by its path")
        return _load_kind(kind, name, file, options, into, mmap=False)


def _load_kind(
    kind: FileKind, path: str, file: BinaryIO, options: LoadOptions, into: object, mmap: bool | None
) -> Any:
    if kind is not FileKind.ZIP:
        if mmap and kind is not FileKind.SAFETENSORS:
            raise _cannot_map(path, "is in a format from before torch 1.6")
        loaded = other_formats.load(kind, path, file, options)
        _warn_unchecked(path)
        return _filled(into, loaded)
    extractor = Extractor(path, file)
    zip_metadata.check_readable(extractor, file)
    if not extractor.has_crcs:
        _warn_unchecked(path)
    if zip_metadata.is_torchscript(extractor):
        return _filled(into, _load_torchscript(extractor, file, options))
    if mmap is None:
        mmap = mapping.is_default() and mapping.is_possible(extractor)
    elif mmap and not mapping.is_possible(extractor):
        raise _cannot_map(path, "has been compressed")
    try:
        mapped = mapping.whole_file(path, file) if mmap else None
        return _ArchiveLoad(extractor, options, mapped).run(into)
    except unpickling.OverrunError:
        raise extractor.damage("a tensor was saved without all of its memory") from None


def _cannot_map(path: str, reason: str) -> RuntimeError:
    return RuntimeError(f"{path} {reason}, so it cannot be mapped. Leave out mmap=True.")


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
            other_formats.load(kind, path, file, LoadOptions("cpu", weights_only=True))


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


def _load_torchscript(extractor: Extractor, file: BinaryIO, options: LoadOptions) -> Any:
    extractor.verify()
    if options.weights_only:
        raise ValueError(
            f"{extractor.path} is a TorchScript program, which can run any code. "
            f"{weights_only_rules.way_out()} Or use torch.jit.load."
        )
    file.seek(0)
    return torch.jit.load(file, options.map_location)  # type: ignore[no-untyped-call]


def _filled(into: object, loaded: Any) -> Any:
    return loaded if into is None else LoadTargets(into, loaded, {}).fill(loaded)


def _warn_unchecked(path: str) -> None:
    warnings.warn(f"{path} was saved without checksums, so damage would go unseen.", stacklevel=4)


class _ArchiveLoad:
    """One load of a zip checkpoint. It reads the storages in batches as the unpickler asks for them."""

    def __init__(
        self, extractor: Extractor, options: LoadOptions, mapped: UntypedStorage | None
    ) -> None:
        """With ``mapped``, which is the whole file, storages are checked and then sliced from it."""
        self._extractor = extractor
        self._options = options
        self._mapped = mapped
        self._move = unpickling.mover(options.map_location)
        self._pickled = pickle_record.read(extractor)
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
            loaded = unpickling.unpickle(self._pickled, self._supply, self._options)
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
            if self._mapped is not None and entry.name not in self._in_place:
                wanted.append((entry, None))
                continue
            storage = self._ready[entry.name] = self._storage_for(entry)
            wanted.append((entry, storage.data_ptr()))
        self._extract(wanted)
        for entry, address in wanted:
            if self._mapped is not None and address is None:
                start = self._extractor.payload_offsets[entry.name]
                self._ready[entry.name] = self._mapped[start : start + entry.size_bytes]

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
                if name in self._unread
                or not (name.startswith("data/") or name == pickle_record.NAME)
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
            options = replace(self._options, map_location="cpu")
            outline = unpickling.unpickle(self._pickled.copy(), supply, options)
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
