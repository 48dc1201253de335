"""The layout of the zip file that ``torch.load`` reads, and the zip's own headers.

A record is one member of the zip: a header, the payload, and a trailer with the CRC. Because the
CRC follows the payload, the file can be written in one pass. Payloads are not compressed, and start
at multiples of 64 bytes.

The storages come first. Their offsets then depend only on their sizes, so a snapshot can be copied
into place before the pickle is finished.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import NamedTuple

FOLDER = b"archive/"
#: A size or an offset from here up needs zip64's wider fields.
ZIP64_FROM_BYTES = 0xFFFFFFFF

_ALIGNMENT_BYTES = 64
#: A narrow field holds this value when the real one is in a zip64 field.
_WIDE = 0xFFFFFFFF
_VERSION = 45  # The first version of the zip format that has zip64.
_FLAGS = 0x0808  # The CRC follows the payload, and names are UTF-8.
_DATE = 0x21  # 1980-01-01, so that equal states give equal files.

LOCAL_HEADER = struct.Struct("<4s5H3I2H")
LOCAL_SIGNATURE = b"PK\x03\x04"
_EXTRA = struct.Struct("<2H")
_ZIP64_ID, _PADDING_ID = 1, 0x4246
_LOCAL_ZIP64 = _EXTRA.pack(_ZIP64_ID, 16) + bytes(16)
_TRAILER_START = b"PK\x07\x08"
_TRAILER = struct.Struct("<4s3I")
_WIDE_TRAILER = struct.Struct("<4sI2Q")
#: The fields that every entry of the directory has in common, and then the whole entry.
_ENTRY_START = struct.pack("<4s6H", b"PK\x01\x02", _VERSION, _VERSION, _FLAGS, 0, 0, _DATE)
_ENTRY = struct.Struct("<16s3I2H10xI")
_ENTRY_ZIP64 = struct.Struct("<2H3Q")
_END_ZIP64 = struct.Struct("<4sQ2H2I4Q")
_END_LOCATOR = struct.Struct("<4sIQI")
_END = struct.Struct("<4s4H2IH")


class ZipRecord(NamedTuple):
    """The name, size and position of one record that is to be written."""

    name: bytes
    size_bytes: int
    #: The file offsets of the header, of the payload, and of the first byte after the trailer.
    start: int
    payload: int
    end: int


#: This takes a tuple of the fields. It is twice as fast as calling the class, which runs Python.
_new_record = partial(tuple.__new__, ZipRecord)


def place(sizes_bytes: Iterable[tuple[bytes, int]], start: int = 0) -> list[ZipRecord]:
    """Lay out records of these names and sizes one after another, from the offset ``start``."""
    narrow = (LOCAL_HEADER.size + _EXTRA.size, _TRAILER.size)
    wide = (LOCAL_HEADER.size + _EXTRA.size + len(_LOCAL_ZIP64), _WIDE_TRAILER.size)
    records = []
    for name, size_bytes in sizes_bytes:
        header_bytes, trailer_bytes = wide if size_bytes >= ZIP64_FROM_BYTES else narrow
        payload = start + header_bytes + len(name)
        payload += -payload % _ALIGNMENT_BYTES
        end = payload + size_bytes + trailer_bytes
        records.append(_new_record((name, size_bytes, start, payload, end)))
        start = end
    return records


def place_storages(sizes_bytes: Sequence[int]) -> list[ZipRecord]:
    names = map((FOLDER + b"data/%d").__mod__, range(len(sizes_bytes)))
    return place(zip(names, sizes_bytes, strict=True))


def end_of(records: Sequence[ZipRecord]) -> int:
    return records[-1].end if records else 0


def header(record: ZipRecord) -> bytes:
    name, size_bytes, start, payload, _ = record
    return name.join(_around_name(len(name), payload - start, size_bytes >= ZIP64_FROM_BYTES))


@cache
def _around_name(name_bytes: int, header_bytes: int, wide: bool) -> tuple[bytes, bytes]:
    """Return the parts of a header that come before and after the name. Few headers differ in them."""
    size, zip64 = (_WIDE, _LOCAL_ZIP64) if wide else (0, b"")
    extra_bytes = header_bytes - LOCAL_HEADER.size - name_bytes
    padding_bytes = extra_bytes - len(zip64) - _EXTRA.size
    fixed = LOCAL_HEADER.pack(
        LOCAL_SIGNATURE, _VERSION, _FLAGS, 0, 0, _DATE, 0, size, size, name_bytes, extra_bytes
    )
    return fixed, zip64 + _EXTRA.pack(_PADDING_ID, padding_bytes) + bytes(padding_bytes)


def trailer(record: ZipRecord, crc: int) -> bytes:
    size_bytes = record.size_bytes
    layout = _WIDE_TRAILER if size_bytes >= ZIP64_FROM_BYTES else _TRAILER
    return layout.pack(_TRAILER_START, crc, size_bytes, size_bytes)


def frame(view: memoryview, records: Sequence[ZipRecord], crcs: Iterable[int]) -> None:
    """Write the records' headers and trailers around their payloads, from the view's start."""
    # This does the work of ``header`` and ``trailer`` in half the time that calls to them would take.
    origin, last_trailer, done = records[0].start, b"", 0
    for (name, size, start, payload, _), crc in zip(records, crcs, strict=True):
        wide, stop = size >= ZIP64_FROM_BYTES, payload - origin
        view[done:stop] = last_trailer + name.join(_around_name(len(name), payload - start, wide))
        last_trailer = (_WIDE_TRAILER if wide else _TRAILER).pack(_TRAILER_START, crc, size, size)
        done = stop + size
    view[done : done + len(last_trailer)] = last_trailer


def directory(records: Sequence[ZipRecord], crcs: Iterable[int]) -> bytes:
    """Return the zip's central directory and end records, which follow the last record."""
    entries = b"".join(_entries(records, crcs))
    count, size, start = len(records), len(entries), end_of(records)
    short_count = min(count, 0xFFFF)
    return b"".join(
        (
            entries,
            _END_ZIP64.pack(b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, size, start),
            _END_LOCATOR.pack(b"PK\x06\x07", 0, start + size, 1),
            _END.pack(
                b"PK\x05\x06", 0, 0, short_count, short_count, _narrow(size), _narrow(start), 0
            ),
        )
    )


def file_bytes(records: Sequence[ZipRecord]) -> int:
    """Return the size of the finished file."""
    entries_bytes = _ENTRY.size * len(records) + sum(map(len, map(attrgetter("name"), records)))
    narrow_count = bisect_left(records, ZIP64_FROM_BYTES, key=attrgetter("end"))
    entries_bytes += _ENTRY_ZIP64.size * (len(records) - narrow_count)
    return end_of(records) + entries_bytes + _END_ZIP64.size + _END_LOCATOR.size + _END.size


def _entries(records: Sequence[ZipRecord], crcs: Iterable[int]) -> Iterator[bytes]:
    for (name, size, start, _, end), crc in zip(records, crcs, strict=True):
        if end < ZIP64_FROM_BYTES:
            yield _ENTRY.pack(_ENTRY_START, crc, size, size, len(name), 0, start) + name
        else:
            zip64 = _ENTRY_ZIP64.pack(_ZIP64_ID, 24, size, size, start)
            fixed = _ENTRY.pack(_ENTRY_START, crc, _WIDE, _WIDE, len(name), len(zip64), _WIDE)
            yield fixed + name + zip64


def _narrow(number: int) -> int:
    """Return what a 32-bit field holds for this number."""
    return _WIDE if number >= ZIP64_FROM_BYTES else number
