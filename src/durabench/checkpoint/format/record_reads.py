"""Reads a checkpoint's records on several threads, and computes each record's CRC on the way.

Every read fills one aligned chunk of memory, as direct I/O requires. Small neighbouring records share a
read, and a record that is longer than a chunk is read in pieces.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from zlib_ng.zlib_ng import crc32, crc32_combine

from durabench.checkpoint.format.archive import LOCAL_HEADER, LOCAL_SIGNATURE
from durabench.checkpoint.format.zip_entries import ZipEntry
from durabench.checkpoint.io import memory
from durabench.checkpoint.io.disk import DiskFile
from durabench.checkpoint.io.file_objects import ObjectReader
from durabench.checkpoint.io.memory import CHUNK_BYTES, AlignedBuffer
from durabench.checkpoint.runtime.pool import ThreadPool

#: What records can be read from.
Source = DiskFile | ObjectReader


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


@dataclass(slots=True)
class RecordRead:
    """The progress of reading one record."""

    entry: ZipEntry
    address: Destination
    #: The file offset of its payload, once that is known.
    payload: int | None = None
    #: The CRC and the length of each piece that has been read, by its offset in the payload.
    pieces: dict[int, tuple[int, int]] = field(default_factory=dict)

    def deliver(self, chunk: AlignedBuffer, start: int, count: int, done: int) -> None:
        """Take ``count`` bytes from ``start`` in the chunk, as the payload's bytes from ``done`` on."""
        self.pieces[done] = (crc32(chunk.view[start : start + count]), count)
        if isinstance(self.address, int):
            memory.copy(self.address + done, chunk.address + start, count)
        elif self.address:
            self.address.copy(done, chunk.address + start, count)

    def crc(self) -> int | None:
        """Return the CRC of the whole payload, or ``None`` if some of it was not read."""
        crc = done = 0
        while done < self.entry.size_bytes and done in self.pieces:
            piece_crc, count = self.pieces[done]
            crc = crc32_combine(crc, piece_crc, count) if done else piece_crc
            done += count
        return crc if self.pieces and done == self.entry.size_bytes else None


def read_all(file: Source, transfers: list[RecordRead], readers: int) -> None:
    """Read the records on up to ``readers`` threads. A record that cannot be read is left unfinished."""
    most_bytes = CHUNK_BYTES - 2 * file.alignment_bytes
    # Read the headers of the long records first. A header that was read among the payloads would
    # wait behind them, and the disk would idle until it arrived.
    with ThreadPool(readers) as pool:
        for transfer in transfers:
            if transfer.entry.end - transfer.entry.start > most_bytes:
                pool.submit(partial(_read_header, file, transfer))
    with ThreadPool(readers) as pool:
        for run in _runs(transfers, most_bytes):
            if run[-1].entry.end - run[0].entry.start > most_bytes:
                _read_in_pieces(file, run[0], pool)
            else:
                pool.submit(partial(_read_run, file, run))


def _runs(transfers: list[RecordRead], most_bytes: int) -> Iterator[list[RecordRead]]:
    """Group neighbouring records that one read can cover. A longer record is a group by itself."""
    run: list[RecordRead] = []
    for transfer in transfers:
        if run and transfer.entry.end - run[0].entry.start > most_bytes:
            yield run
            run = []
        run.append(transfer)
    if run:
        yield run


def _read_run(file: Source, run: list[RecordRead]) -> None:
    with memory.borrowed_chunk() as chunk:
        base = _fill(chunk, file, run[0].entry.start, run[-1].entry.end)
        if base is None:
            return
        for transfer in run:
            if payload := _find_payload(transfer.entry, chunk, base):
                transfer.payload = payload
                transfer.deliver(chunk, payload - base, transfer.entry.size_bytes, 0)


def _read_header(file: Source, transfer: RecordRead) -> None:
    entry = transfer.entry
    with memory.borrowed_chunk() as chunk:
        header_end = entry.start + LOCAL_HEADER.size + len(entry.info.filename.encode())
        base = _fill(chunk, file, entry.start, header_end)
        transfer.payload = None if base is None else _find_payload(entry, chunk, base)


def _read_in_pieces(file: Source, transfer: RecordRead, pool: ThreadPool) -> None:
    if not (payload := transfer.payload):
        return
    stop = payload + transfer.entry.size_bytes
    cuts = range(payload - payload % file.alignment_bytes + CHUNK_BYTES, stop, CHUNK_BYTES)
    for start, end in pairwise((payload, *cuts, stop)):
        pool.submit(partial(_read_piece, file, transfer, start, end, start - payload))


def _read_piece(file: Source, transfer: RecordRead, start: int, end: int, done: int) -> None:
    with memory.borrowed_chunk() as chunk:
        base = _fill(chunk, file, start, end)
        if base is not None:
            transfer.deliver(chunk, start - base, end - start, done)


def _fill(chunk: AlignedBuffer, file: Source, start: int, end: int) -> int | None:
    """Read the aligned blocks that cover a range into the chunk.

    Return the file offset of the first block, or ``None`` if the file ends before the range does.
    """
    base = start - start % file.alignment_bytes
    blocks = chunk.view[: memory.round_up(end - base, file.alignment_bytes)]
    return base if file.read(blocks, base, end - base) else None


def _find_payload(entry: ZipEntry, chunk: AlignedBuffer, base: int) -> int | None:
    """Return the payload's file offset, or ``None`` if the header disagrees with the directory."""
    signature, *_, name_bytes, extra_bytes = LOCAL_HEADER.unpack_from(
        chunk.view, entry.start - base
    )
    name_start = entry.start + LOCAL_HEADER.size
    name = chunk.view[name_start - base : name_start - base + name_bytes]
    encoding = "utf-8" if entry.info.flag_bits & 0x800 else "cp437"
    payload: int = name_start + name_bytes + extra_bytes
    agrees = signature == LOCAL_SIGNATURE and name == entry.info.orig_filename.encode(encoding)
    return payload if agrees and payload + entry.size_bytes <= entry.end else None
