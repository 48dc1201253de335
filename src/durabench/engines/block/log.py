"""What a disk was asked to do, in order: ``NAME.index`` lists the requests, ``NAME.data`` holds the bytes."""

import struct
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from durabench.engines.block.extents import Extent, ExtentMap

#: Kind, offset on the disk, and length. The bytes of the writes follow one another in the data file.
ENTRY = struct.Struct("<BQQ")


class Kind(IntEnum):
    WRITE = 1
    #: A discard, or a write of nothing but zeros.
    ZERO = 2
    FLUSH = 3


class DiskRequest(NamedTuple):
    kind: Kind
    start: int
    end: int
    log_offset: int

    def apply(self, disk: ExtentMap, log: int, lost: tuple[int, int] | None = None) -> None:
        """``lost`` is a range of its bytes, counted from its start, that never arrives."""
        ranges = [(self.start, self.end)]
        if lost:
            ranges = [(self.start, self.start + lost[0]), (self.start + lost[1], self.end)]
        for start, end in ranges:
            if start < end and self.kind is Kind.WRITE:
                disk.put(Extent(start, end, log, self.log_offset + start - self.start))
            elif start < end:
                disk.clear(start, end)


def data_path(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}.data")


def index_path(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}.index")


def read_log(stem: Path) -> list[DiskRequest]:
    """Raises ``ValueError`` or ``struct.error`` if the two files do not agree."""
    requests = []
    log_offset = 0
    for kind, start, length in ENTRY.iter_unpack(index_path(stem).read_bytes()):
        requests.append(DiskRequest(Kind(kind), start, start + length, log_offset))
        log_offset += length if kind == Kind.WRITE else 0
    if data_path(stem).stat().st_size < log_offset:
        raise ValueError(f"{data_path(stem).name} is cut short")
    return requests


def replayed(requests: list[DiskRequest], log: int, disk: ExtentMap | None = None) -> ExtentMap:
    """A copy of ``disk``, or a blank one, after all of ``requests``."""
    disk = ExtentMap() if disk is None else disk.copy()
    for request in requests:
        request.apply(disk, log)
    return disk
