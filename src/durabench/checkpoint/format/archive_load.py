"""Loads a zip checkpoint: reads and verifies its storages, and rebuilds its object around them."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import UntypedStorage

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.format import (
    pickle_record,
    plain_pickles,
    trees,
    unpickling,
    zip_metadata,
)
from durabench.checkpoint.format.extraction import Extractor, StartReads
from durabench.checkpoint.format.load_into import LoadTargets
from durabench.checkpoint.format.plain_pickles import PlainPickle
from durabench.checkpoint.format.record_reads import Wanted
from durabench.checkpoint.format.unpickling import LoadOptions
from durabench.checkpoint.format.zip_entries import ZipEntry
from durabench.checkpoint.io import memory, new_storages

#: Storages are read in batches of this size, so the host never has to hold all of a checkpoint that
#: is going to a GPU.
_BATCH_BYTES = 1 << 30
_NAMES_SHOWN = 5
#: This is long enough for a reader that is waiting for the GIL to wake and take it.
_HANDOVER_S = 0.00002


class ArchiveLoad:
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
        elif self._mapped is None and not self._swap:
            made: list[Any] = []
            self._read_during(partial(self._make_while_reading, made), self._order)
            if made:
                return made.pop()
        try:
            if self._plain:
                loaded = self._plain.unpickle(self._supply)
            else:
                loaded = unpickling.unpickle(self._pickled, self._supply, self._options)
            unpickling.check_sparse_tensors()
        finally:
            unpickling.forget_sparse_tensors()
        rest = self._the_rest()
        self._read_during(lambda start: start((entry, None) for entry in rest), rest)
        return targets.fill(loaded) if targets else loaded

    @cached_property
    def _plain(self) -> PlainPickle | None:
        pause = partial(time.sleep, _HANDOVER_S)
        return plain_pickles.examine(self._pickled.code, self._options, pause)

    def _make_while_reading(self, made: list[Any], start: StartReads) -> None:
        """Start on the first batch. If possible, start on all the others too, and make the object.

        That takes a plain pickle whose tensors stay on the host, since nothing may look at their bytes
        before they are verified. The object is added to ``made``.
        """
        start(self._allocated(self._take_batch(0)))
        if not (plain := self._plain):
            return
        origins = {facts.origin for facts in plain.tensors}
        if not unpickling.stay_on_host(origins, self._options.map_location):
            return
        if self._unread:
            needed = {f"data/{key}" for key in plain.keys}
            names = [name for name in self._unread if name in needed]
            start(self._allocated([self._order[self._unread.pop(name)] for name in names]))
        start((entry, None) for entry in self._the_rest())
        made.append(plain.unpickle(self._supply_unverified))

    def _supply_unverified(self, name: str, size_bytes: int, *_: object) -> UntypedStorage:
        """Return a storage that may not be filled yet. It stays in ``_ready``, and so stays alive."""
        self._check_size(name, size_bytes)
        return self._ready[name] if size_bytes else memory.new_storage(0)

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
        batch = self._take_batch(first)
        self._read_during(lambda start: start(self._allocated(batch)), batch)
        if self._mapped is not None:
            for entry in batch:
                if entry.name not in self._in_place:
                    start = self._extractor.payload_offsets[entry.name]
                    self._ready[entry.name] = self._mapped[start : start + entry.size_bytes]

    def _take_batch(self, first: int) -> list[ZipEntry]:
        """Return the unread records that follow one another from ``first`` on, and count them as read."""
        batch, total_bytes = list[ZipEntry](), 0
        for index in range(first, len(self._order)):
            entry = self._order[index]
            total_bytes += entry.size_bytes
            if batch and (total_bytes > _BATCH_BYTES or entry.name not in self._unread):
                break
            del self._unread[entry.name]
            batch.append(entry)
        return batch

    def _allocated(self, batch: list[ZipEntry]) -> Iterator[Wanted]:
        """Yield each record with the address to read it to: the caller's storage, or else a new one."""
        fitting = {entry.name for entry in batch if self._fits(entry)} if self._in_place else ()
        fresh = new_storages.allocate(
            [
                entry.size_bytes
                for entry in batch
                if entry.name not in fitting
                and (self._mapped is None or entry.name in self._in_place)
            ]
        )
        for entry in batch:
            name = entry.name
            if self._mapped is not None and name not in self._in_place:
                yield entry, None
            else:
                storage = self._ready[name] = (
                    self._in_place[name] if name in fitting else next(fresh)
                )
                yield entry, storage.data_ptr()

    def _fits(self, entry: ZipEntry) -> bool:
        """Return whether the record can be read straight into a storage of the caller's."""
        target = self._in_place.get(entry.name)
        return (
            target is not None
            and target.device.type == "cpu"
            and target.nbytes() == entry.size_bytes
        )

    def _the_rest(self) -> list[ZipEntry]:
        """Return the records that the object has no use for. They have to be verified all the same."""
        return [
            entry
            for name, entry in self._extractor.entries.items()
            if name in self._unread or not (name.startswith("data/") or name == pickle_record.NAME)
        ]

    def _read_during(self, work: Callable[[StartReads], object], entries: list[ZipEntry]) -> None:
        span_bytes = sum(entry.end - entry.start for entry in entries)
        if damaged := self._extractor.extract_during(work, span_bytes):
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
            if self._plain:
                outline = self._plain.unpickle(supply)
            else:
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
