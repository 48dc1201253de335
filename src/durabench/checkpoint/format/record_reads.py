"""Reads a checkpoint's records on several threads, and checks each record's CRC on the way.

Every read fills one aligned chunk of memory, as direct I/O requires. Small neighbouring records share a
read, and a record that is longer than a chunk is read in pieces.
"""

import struct
import threading
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise

from zlib_ng.zlib_ng import crc32, crc32_combine

from durabench.checkpoint.format.archive import LOCAL_SIGNATURE
from durabench.checkpoint.format.zip_entries import ZipEntry
from durabench.checkpoint.io import bulk_copies, memory
from durabench.checkpoint.io.disk import DiskFile
from durabench.checkpoint.io.file_objects import ObjectReader
from durabench.checkpoint.io.memory import CHUNK_BYTES, AlignedBuffer
from durabench.checkpoint.runtime.pool import ThreadPool

#: What records can be read from.
Source = DiskFile | ObjectReader

#: Of a record's own header, only the signature and the lengths of the name and the padding are used.
_HEADER = struct.Struct("<4s22x2H")


class Scatter:
    """Several places in memory, each of which takes one stretch of a payload."""

    def __init__(self, targets: Iterable[tuple[int, int]]) -> None:
        """Take each stretch's offset and address. One starts at zero, and each runs to the next."""
        self._offsets, self._addresses = zip(*sorted(targets), strict=True)

    def copy(self, offset: int, source: int, count: int) -> None:
        """Copy the payload's bytes from ``offset`` on, which are at the address ``source``."""
        index, end = bisect_right(self._offsets, offset) - 1, offset + count
        while offset < end:
            stop = end if index + 1 == len(self._offsets) else min(end, self._offsets[index + 1])
            target = self._addresses[index] + offset - self._offsets[index]
            memory.copy(target, source, stop - offset)
            index, offset, source = index + 1, stop, source + stop - offset


#: The memory that a payload is copied to. With ``None`` it is only checked.
Destination = int | Scatter | None
#: A record, and where it goes.
Wanted = tuple[ZipEntry, Destination]


def deliver(destination: Destination, offset: int, source: int, count: int) -> None:
    """Copy a payload's bytes from ``offset`` on, which are at the address ``source``."""
    if isinstance(destination, int):
        bulk_copies.fill(destination + offset, source, count)
    elif destination:
        destination.copy(offset, source, count)


class _LongRecord:
    """The progress of reading one record in pieces."""

    def __init__(self, entry: ZipEntry, destination: Destination) -> None:
        self.entry = entry
        self.destination = destination
        #: The file offset of its payload. It stays ``None`` if the header is damaged.
        self.payload: int | None = None
        #: Set once the first piece, which holds the header, has been read or given up.
        self.header_seen = threading.Event()
        #: The CRC and the length of each piece that has been read, by its offset in the payload.
        self.pieces: dict[int, tuple[int, int]] = {}

    def crc(self) -> int | None:
        """Return the CRC of the whole payload, or ``None`` if some of it was not read."""
        crc = done = 0
        while done < self.entry.size_bytes and done in self.pieces:
            piece_crc, count = self.pieces[done]
            crc = crc32_combine(crc, piece_crc, count)
            done += count
        return crc if done == self.entry.size_bytes else None


class RecordReader:
    """Reads uncompressed records on a pool's threads, while its caller goes on."""

    def __init__(self, file: Source, pool: ThreadPool, has_crcs: bool) -> None:
        self._file = file
        self._pool = pool
        self._has_crcs = has_crcs
        self._long: list[_LongRecord] = []
        self._whole: dict[str, int] = {}

    def start(self, wanted: Iterable[Wanted]) -> None:
        """Queue the reads. Each begins as soon as ``wanted`` has yielded the records that it covers."""
        most_bytes = CHUNK_BYTES - 2 * self._file.alignment_bytes
        run: list[Wanted] = []
        reached = limit = 0
        for each in wanted:
            entry = each[0]
            if run and (entry.end > limit or entry.start < reached):
                self._pool.submit(partial(self._read_run, run))
                run = []
            if not run:
                limit = entry.start + most_bytes
            reached = entry.end
            if reached > limit:
                self._start_pieces(_LongRecord(*each))
            else:
                run.append(each)
        if run:
            self._pool.submit(partial(self._read_run, run))

    def whole_records(self) -> dict[str, int]:
        """Return the payload's file offset for each record that proved whole. The pool must have ended."""
        for record in self._long:
            crc = record.crc()
            right = crc == record.entry.crc if self._has_crcs else crc is not None
            if record.payload and right:
                self._whole[record.entry.name] = record.payload
        return self._whole

    def _read_run(self, run: list[Wanted]) -> None:
        with memory.borrowed_chunk() as chunk:
            base = self._fill(chunk, run[0][0].start, run[-1][0].end)
            if base is None:
                return
            view, address = chunk.view, chunk.address
            found, spans = [], []
            for entry, destination in run:
                if at := _find_payload(entry, view, base):
                    found.append((entry, at))
                    if isinstance(destination, int):
                        spans.append((destination, address + at, entry.size_bytes))
                    else:
                        deliver(destination, 0, address + at, entry.size_bytes)
            if self._has_crcs and not _match_their_crcs(found, view):
                found = [each for each in found if _match_their_crcs([each], view)]
            bulk_copies.fill_all(spans)
            self._whole.update({entry.name: base + at for entry, at in found})

    def _start_pieces(self, record: _LongRecord) -> None:
        self._long.append(record)
        start, end = record.entry.start, record.entry.end
        cuts = range(start - start % self._file.alignment_bytes + CHUNK_BYTES, end, CHUNK_BYTES)
        first, *others = pairwise((start, *cuts, end))
        self._pool.submit(partial(self._read_piece, record, *first), record.header_seen.set)
        for piece in others:
            self._pool.submit(partial(self._read_piece, record, *piece))

    def _read_piece(self, record: _LongRecord, start: int, end: int) -> None:
        with memory.borrowed_chunk() as chunk:
            base = self._fill(chunk, start, end)
            if base is None:
                return
            if start == record.entry.start:
                if at := _find_payload(record.entry, chunk.view, base):
                    record.payload = base + at
                record.header_seen.set()
            # The first piece was queued first, so some thread has already taken it.
            record.header_seen.wait()
            if not (payload := record.payload):
                return
            start, end = max(start, payload), min(end, payload + record.entry.size_bytes)
            if start < end:
                crc = crc32(chunk.view[start - base : end - base])
                deliver(
                    record.destination, start - payload, chunk.address + start - base, end - start
                )
                record.pieces[start - payload] = (crc, end - start)

    def _fill(self, chunk: AlignedBuffer, start: int, end: int) -> int | None:
        """Read the aligned blocks that cover a range into the chunk.

        Return the file offset of the first block, or ``None`` if the file ends before the range does.
        """
        alignment_bytes = self._file.alignment_bytes
        base = start - start % alignment_bytes
        blocks = chunk.view[: memory.round_up(end - base, alignment_bytes)]
        return base if self._file.read(blocks, base, end - base) else None


def _find_payload(entry: ZipEntry, chunk: memoryview, base: int) -> int | None:
    """Return the payload's offset in the chunk, or ``None`` if the header disagrees with the directory."""
    _, header_name, start, end, size_bytes, _ = entry
    signature, name_bytes, extra_bytes = _HEADER.unpack_from(chunk, start - base)
    name_at = start - base + _HEADER.size
    at: int = name_at + name_bytes + extra_bytes
    agrees = signature == LOCAL_SIGNATURE and chunk[name_at : name_at + name_bytes] == header_name
    return at if agrees and base + at + size_bytes <= end else None


def _match_their_crcs(found: Sequence[tuple[ZipEntry, int]], chunk: memoryview) -> bool:
    """Return whether the payloads at these offsets in the chunk have the CRCs of their entries.

    A pass over each payload would give up the GIL each time, and wait to get it back. So one pass
    covers them all, with the headers between them. What it should give follows from the entries' CRCs
    and from those headers. That finds damage as surely as the CRC of one record of that length.
    """
    first = done = found[0][1] if found else 0
    expected = 0
    for entry, at in found:
        expected = crc32_combine(crc32(chunk[done:at], expected), entry.crc, entry.size_bytes)
        done = at + entry.size_bytes
    return crc32(chunk[first:done]) == expected
