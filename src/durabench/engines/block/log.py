"""The block log, which lists every request that the recorded disk received, in order.

A log is two files. ``NAME.index`` has one entry for each request, and ``NAME.data`` has the bytes of
the writes, end to end.
"""

import struct
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from durabench.engines.extents import Extent, ExtentMap

#: One entry of the index: the request's kind, its offset on the disk, and its length.
ENTRY = struct.Struct("<BQQ")


class Kind(IntEnum):
    """What a request asks the disk to do. Recordings store these numbers."""

    WRITE = 1
    #: A discard, or a write of nothing but zeros.
    ZERO = 2
    FLUSH = 3


class DiskRequest(NamedTuple):
    """One logged request: its range on the disk and, for a write, where the log has its bytes."""

    kind: Kind
    start: int
    end: int
    log_offset: int

    def apply(self, disk: ExtentMap, log: int, lost: tuple[int, int] | None = None) -> None:
        """Carry the request out on ``disk``, whose extents know this log by the number ``log``.

        To tear the request, pass as ``lost`` a range, counted from its start, that is left out.
        """
        ranges = [(self.start, self.end)]
        if lost:
            ranges = [(self.start, self.start + lost[0]), (self.start + lost[1], self.end)]
        for start, end in ranges:
            if self.kind is Kind.WRITE:
                disk.put(Extent(start, end, log, self.log_offset + start - self.start))
            else:
                disk.clear(start, end)


def data_path(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}.data")


def index_path(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}.index")


def read_log(stem: Path) -> list[DiskRequest]:
    """Return a log's requests. Raises ``ValueError`` or ``struct.error`` if the log is damaged."""
    requests = []
    log_offset = 0
    for kind, start, length in ENTRY.iter_unpack(index_path(stem).read_bytes()):
        requests.append(DiskRequest(Kind(kind), start, start + length, log_offset))
        log_offset += length if kind == Kind.WRITE else 0
    if data_path(stem).stat().st_size < log_offset:
        raise ValueError(f"{data_path(stem).name} is cut short")
    return requests


def replayed(requests: list[DiskRequest], log: int, disk: ExtentMap | None = None) -> ExtentMap:
    """Apply the requests to a copy of ``disk``, or to a blank disk, and return the result."""
    disk = ExtentMap() if disk is None else disk.copy()
    for request in requests:
        request.apply(disk, log)
    return disk
