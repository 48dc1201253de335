"""Reads the usual zip directory quickly, a column at a time.

``zipfile`` takes several microseconds for each record, and no tensor can be read until it is done.
This module reads only what ``save`` and ``torch.save`` write. It leaves anything else to ``zipfile``,
and that includes all damage.
"""

import struct
from typing import BinaryIO, NamedTuple

import numpy as np

_END = struct.Struct("<4sI2xH2IH")
_END_ZIP64 = struct.Struct("<4sQ4xQ8x3Q4sIQI")  # With the locator that follows it.
_END_ZIP64_REST_BYTES = 44
_SIGNATURE = b"PK\x01\x02"
#: The fixed fields of an entry, after its signature.
_FIELDS = np.dtype(
    {
        "names": ["version", "method", "crc", "packed", "size", "name", "extra", "note", "start"],
        "formats": ["u1", "<u2", "<u4", "<u4", "<u4", "<u2", "<u2", "<u2", "<u4"],
        "offsets": [2, 6, 12, 16, 20, 24, 26, 28, 38],
    }
)
_NEWEST_VERSION = 63
#: A narrow field holds this value when the real one is in the entry's zip64 field.
_WIDE = 0xFFFFFFFF
_ZIP64_ID = 1


class ZipDirectory(NamedTuple):
    """The directory's facts about the records, with one list for each fact."""

    #: The file offset of the directory itself.
    start: int
    names: list[str]
    #: Each name as the record's own header must spell it.
    header_names: list[bytes]
    starts: list[int]
    sizes_bytes: list[int]
    crcs: list[int]


def read_usual(file: BinaryIO, file_bytes: int) -> ZipDirectory | None:
    """Return the directory, if its records are uncompressed, in order and named in ASCII."""
    if not (place := _find(file, file_bytes)):
        return None
    start, size_bytes, count = place
    file.seek(start)
    # A signature may also occur by chance within an entry. The count is then wrong.
    before, *entries = file.read(size_bytes).split(_SIGNATURE)
    fixed_bytes = _FIELDS.itemsize
    fixed = b"".join([entry[:fixed_bytes] for entry in entries])
    if before or not entries or len(entries) != count or len(fixed) != count * fixed_bytes:
        return None
    fields = np.frombuffer(fixed, _FIELDS)
    name_ends = fields["name"].astype(np.int64) + fixed_bytes
    if (
        (name_ends + fields["extra"] + fields["note"]).tolist() != list(map(len, entries))
        or fields["method"].any()
        or fields["version"].max() > _NEWEST_VERSION
    ):
        return None
    ends = name_ends.tolist()
    header_names = [entry[fixed_bytes:end] for entry, end in zip(entries, ends, strict=True)]
    joined = b"\0".join(header_names)
    if not joined.isascii() or len(names := joined.decode().split("\0")) != count:
        return None
    starts, sizes_bytes = fields["start"].tolist(), fields["size"].tolist()
    for index in np.flatnonzero(fields["extra"]).tolist():
        narrow = (sizes_bytes[index], int(fields["packed"][index]), starts[index])
        if not (wide := _widened(narrow, entries[index][ends[index] :])):
            return None
        sizes_bytes[index], _, starts[index] = wide
    if starts != sorted(starts):
        return None
    return ZipDirectory(start, names, header_names, starts, sizes_bytes, fields["crc"].tolist())


def _find(file: BinaryIO, file_bytes: int) -> tuple[int, int, int] | None:
    """Return the directory's offset, size and number of entries, if the file ends as usual."""
    tail_bytes = _END_ZIP64.size + _END.size
    if file_bytes < tail_bytes:
        return None
    file.seek(file_bytes - tail_bytes)
    if len(tail := file.read(tail_bytes)) != tail_bytes:
        return None
    signature, disks, count, size_bytes, start, note_bytes = _END.unpack(tail[-_END.size :])
    if signature != b"PK\x05\x06" or disks or note_bytes:
        return None
    end = file_bytes - _END.size
    signature, rest_bytes, disks, *wide, locator, disk, at, total = _END_ZIP64.unpack_from(tail)
    if locator == b"PK\x06\x07":
        end -= _END_ZIP64.size
        usual = (b"PK\x06\x06", _END_ZIP64_REST_BYTES, 0, 0, end, 1)
        if (signature, rest_bytes, disks, disk, at, total) != usual:
            return None
        count, size_bytes, start = wide
    return (start, size_bytes, count) if start + size_bytes == end else None


def _widened(narrow: tuple[int, ...], extra: bytes) -> list[int] | None:
    """Return the real values of the narrow fields, if ``extra`` is their zip64 field and no more."""
    count = narrow.count(_WIDE)
    if len(extra) != 4 + 8 * count:
        return None
    identifier, size_bytes, *values = struct.unpack(f"<2H{count}Q", extra)
    if (identifier, size_bytes) != (_ZIP64_ID, 8 * count):
        return None
    return [values.pop(0) if number == _WIDE else number for number in narrow]
