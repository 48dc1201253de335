"""Puts the storages' records into a stream, straight from the live tensors.

Copying one small tensor pushes the interpreter's own data out of the processor's cache, and the Python
that runs next is several times slower for it. So the records that fit in one chunk are handled
together, and next to no Python runs between their copies.
"""

from bisect import bisect_left
from collections.abc import Callable
from operator import attrgetter

from torch import UntypedStorage
from zlib_ng.zlib_ng import crc32

from durabench.checkpoint.format import archive
from durabench.checkpoint.format.archive import ZipRecord
from durabench.checkpoint.io.memory import ADDRESSES
from durabench.checkpoint.io.stream import ChunkStream


def put_records(
    records: list[ZipRecord],
    storages: list[UntypedStorage],
    on_host: bool,
    meanwhile: Callable[[int], None],
    stream: ChunkStream,
) -> list[int]:
    """Put each storage with its header and trailer, and return the CRCs of the copies.

    ``meanwhile`` is told how many more records have been put. It is for work that would otherwise
    keep the disk waiting before the first record, or after the last.
    """
    crcs: list[int] = []
    while (first := len(crcs)) < len(records):
        room, start = stream.room(), records[first].start
        stop = bisect_left(records, start + len(room), first, key=attrgetter("end"))
        if on_host and stop > first:
            crcs += _fill(room, records[first:stop], storages[first:stop])
            stream.fill(records[stop - 1].end - start)
        else:
            crcs.append(_put_one(stream, records[first], storages[first]))
        meanwhile(len(crcs) - first)
    return crcs


def _put_one(stream: ChunkStream, record: ZipRecord, storage: UntypedStorage) -> int:
    _check_sizes([record], [storage])
    stream.put(archive.header(record))
    crc = stream.put_storage(storage, record.size_bytes)
    stream.put(archive.trailer(record, crc))
    return crc


def _fill(room: memoryview, records: list[ZipRecord], storages: list[UntypedStorage]) -> list[int]:
    """Write whole records at the start of the room, and return their CRCs."""
    _check_sizes(records, storages)
    origin, crcs = records[0].start, []
    addresses = map(UntypedStorage.data_ptr, storages)
    copies = [
        (room[payload - origin : payload - origin + size], ADDRESSES[address : address + size])
        for (_, size, _, payload, _), address in zip(records, addresses, strict=True)
    ]
    for target, source in copies:
        target[:] = source
        crcs.append(crc32(target))
    archive.frame(room, records, crcs)
    return crcs


def _check_sizes(records: list[ZipRecord], storages: list[UntypedStorage]) -> None:
    if list(map(UntypedStorage.nbytes, storages)) != [record.size_bytes for record in records]:
        raise RuntimeError("A tensor's storage was resized while it was being saved.")
