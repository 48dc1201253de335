"""The layout of the zip file that ``torch.load`` reads, and the zip's own headers.

A record is one member of the zip: a header, the payload, and a trailer with the CRC. Because the
CRC follows the payload, the file can be written in one pass. Payloads are not compressed, and start
at multiples of 64 bytes.

The storages come first. Their offsets then depend only on their sizes, so a snapshot can be copied
into place before the pickle is finished.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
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
_TRAILER = struct.Struct("<4s3I")
_WIDE_TRAILER = struct.Struct("<4sI2Q")
_ENTRY = struct.Struct("<4s6H3I5H2I")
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


def place(sizes_bytes: Iterable[tuple[bytes, int]], start: int = 0) -> list[ZipRecord]:
    """Lay out records of these names and sizes one after another, from the offset ``start``."""
    records = []
    for name, size_bytes in sizes_bytes:
        wide = size_bytes >= ZIP64_FROM_BYTES
        payload = start + LOCAL_HEADER.size + len(name) + _EXTRA.size
        if wide:
            payload += len(_LOCAL_ZIP64)
        payload += -payload % _ALIGNMENT_BYTES
        end = payload + size_bytes + (_WIDE_TRAILER if wide else _TRAILER).size
        records.append(ZipRecord(name, size_bytes, start, payload, end))
        start = end
    return records


def place_storages(sizes_bytes: Sequence[int]) -> list[ZipRecord]:
    return place((b"%bdata/%d" % (FOLDER, key), size) for key, size in enumerate(sizes_bytes))


def end_of(records: Sequence[ZipRecord]) -> int:
    return records[-1].end if records else 0


def header(record: ZipRecord) -> bytes:
    name, size_bytes, start, payload, _ = record
    size, zip64 = (_WIDE, _LOCAL_ZIP64) if size_bytes >= ZIP64_FROM_BYTES else (0, b"")
    extra_bytes = payload - start - LOCAL_HEADER.size - len(name)
    padding_bytes = extra_bytes - len(zip64) - _EXTRA.size
    fixed = LOCAL_HEADER.pack(
        LOCAL_SIGNATURE, _VERSION, _FLAGS, 0, 0, _DATE, 0, size, size, len(name), extra_bytes
    )
    return fixed + name + zip64 + _EXTRA.pack(_PADDING_ID, padding_bytes) + bytes(padding_bytes)


def trailer(record: ZipRecord, crc: int) -> bytes:
    layout = _WIDE_TRAILER if record.size_bytes >= ZIP64_FROM_BYTES else _TRAILER
    return layout.pack(b"PK\x07\x08", crc, record.size_bytes, record.size_bytes)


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
    entries_bytes = sum(_ENTRY.size + len(record.name) for record in records)
    entries_bytes += sum(_ENTRY_ZIP64.size for record in records if record.end >= ZIP64_FROM_BYTES)
    return end_of(records) + entries_bytes + _END_ZIP64.size + _END_LOCATOR.size + _END.size


def _entries(records: Sequence[ZipRecord], crcs: Iterable[int]) -> Iterator[bytes]:
    for (name, size, start, _, end), crc in zip(records, crcs, strict=True):
        zip64 = b""
        if end >= ZIP64_FROM_BYTES:
            zip64 = _ENTRY_ZIP64.pack(_ZIP64_ID, 24, size, size, start)
            size = start = _WIDE
        fields = (_FLAGS, 0, 0, _DATE, crc, size, size, len(name), len(zip64), 0, 0, 0, 0, start)
        yield _ENTRY.pack(b"PK\x01\x02", _VERSION, _VERSION, *fields) + name + zip64


def _narrow(number: int) -> int:
    """Return what a 32-bit field holds for this number."""
    return _WIDE if number >= ZIP64_FROM_BYTES else number
