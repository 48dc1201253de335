"""``durabench.save``, which writes a checkpoint and returns once it is durable."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import UntypedStorage
from zlib_ng.zlib_ng import crc32

from durabench.checkpoint.files import StrPath
from durabench.checkpoint.format import archive
from durabench.checkpoint.format.archive import ZipRecord
from durabench.checkpoint.format.pickling import capture
from durabench.checkpoint.io import outputs
from durabench.checkpoint.io.outputs import USUAL_PLACING, Output
from durabench.checkpoint.io.replace import Placing
from durabench.checkpoint.io.stream import ChunkStream, streaming
from durabench.phases import FORMER_NAMES, Phase, timed


class _PhaseTimes(dict[str, float]):
    """Seconds by phase. Programs written for the first release may still use its names as keys."""

    def __missing__(self, name: str) -> float:
        if name in FORMER_NAMES and FORMER_NAMES[name] in self:
            return self[FORMER_NAMES[name]]
        raise KeyError(name)

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(FORMER_NAMES.get(name, name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(FORMER_NAMES.get(name, name), default)


@dataclass(frozen=True)
class Receipt:
    """What a finished save reports about itself."""

    #: ``direct``, or ``buffered`` if any of it went through the page cache.
    io_mode: str
    #: Seconds by the value of a ``Phase``.
    phases_s: dict[str, float]


_last_receipt: Receipt | None = None


def last_receipt() -> Receipt | None:
    """Return the receipt of the save that finished last in this process.

    ``save`` returns nothing, as ``torch.save`` does, so this is how the benchmark learns its phases.
    """
    return _last_receipt


def save(obj: object, path: StrPath) -> None:
    """Save what ``torch.save`` would, and return once it is on stable storage.

    ``torch.load`` can read the file. A crash or an error leaves the old file or the new one, whole.
    """
    save_with_records(obj, path, {})


def save_with_records(
    obj: object,
    path: StrPath,
    extra_records: Mapping[str, bytes],
    placing: Placing = USUAL_PLACING,
) -> None:
    """Work like ``save``, and add these small records to the file. ``torch.load`` ignores them."""
    output, phases_s = outputs.at_path(path, placing), dict[str, float]()
    with timed(phases_s, Phase.SERIALIZE):
        captured, storages = capture(obj)
        records = archive.place_storages(captured.sizes_bytes)
        pickled = captured.pickle()
    put_storages = partial(_put_live, records, storages)
    write_archive(output, pickled, records, put_storages, phases_s, extra_records=extra_records)


def write_archive(
    output: Output,
    pickled: bytes,
    storage_records: Sequence[ZipRecord],
    put_storages: Callable[[ChunkStream], list[int]],
    phases_s: dict[str, float],
    paced: Callable[[Iterable[int]], Iterable[int]] = iter,
    extra_records: Mapping[str, bytes] | None = None,
) -> Receipt:
    """Write a checkpoint file durably. Both the blocking and the background save end here.

    ``put_storages`` puts the ``storage_records`` into the stream, with their headers and trailers,
    and returns their CRCs. ``paced`` wraps long Python loops, so that they can give way to
    training.
    """
    # No .format_version record is written. It would tell torch that the records have torch's own
    # order and padding.
    contents = {b"data.pkl": pickled, b"byteorder": sys.byteorder.encode(), b"version": b"3\n"}
    contents |= {name.encode(): data for name, data in (extra_records or {}).items()}
    sizes_bytes = ((archive.FOLDER + name, len(data)) for name, data in contents.items())
    last_records = archive.place(sizes_bytes, archive.end_of(storage_records))
    records = [*storage_records, *last_records]

    def put_all(stream: ChunkStream) -> None:
        crcs = put_storages(stream)
        for record, data in zip(last_records, contents.values(), strict=True):
            crcs.append(crc32(data))
            for part in (archive.header(record), data, archive.trailer(record, crcs[-1])):
                stream.put(part)
        stream.put(archive.directory(records, paced(crcs)))

    return write_stream(output, archive.file_bytes(records), put_all, phases_s)


def write_stream(
    output: Output,
    size_bytes: int,
    put_all: Callable[[ChunkStream], None],
    phases_s: dict[str, float],
) -> Receipt:
    """Write a file of any format, whose ``size_bytes`` are put into a stream by ``put_all``."""
    with (
        output(phases_s) as file,
        timed(phases_s, Phase.WRITE),
        streaming(file, size_bytes) as stream,
    ):
        put_all(stream)
    global _last_receipt
    receipt = _last_receipt = Receipt(
        "direct" if file.direct else "buffered", _PhaseTimes(phases_s)
    )
    return receipt


def _put_live(
    records: list[ZipRecord], storages: list[UntypedStorage], stream: ChunkStream
) -> list[int]:
    """Put the storages into the stream straight from the live tensors, and return their CRCs."""
    crcs = []
    for record, storage in zip(records, storages, strict=True):
        if storage.nbytes() != record.size_bytes:
            raise RuntimeError("A tensor's storage was resized while it was being saved.")
        stream.put(archive.header(record))
        crcs.append(stream.put_storage(storage, record.size_bytes))
        stream.put(archive.trailer(record, crcs[-1]))
    return crcs
