"""Finds the *redundant* requests of a run, whose arrival or loss changes none of the subject's files.

Two cuts that differ only in such requests are the same crash state. Most of what a journalled
filesystem writes is of this kind, and so is the file through which the engine forces commits.
"""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from durabench.engines.block.log import DiskRequest, Kind, data_path
from durabench.engines.block.trace import BlockTrace
from durabench.storage.filesystems.row import DiskWrite, Filesystem


def redundant_requests(
    trace: BlockTrace, log: Path, filesystem: Filesystem, own_blocks: Sequence[range]
) -> frozenset[int]:
    """Return their indexes. ``own_blocks`` are the ranges of the disk that hold the engine's own file."""
    epochs: list[list[DiskWrite]] = [[]]
    own = set()
    with data_path(log).open("rb", buffering=0) as data:
        for index, request in enumerate(trace.requests):
            if request.kind is Kind.FLUSH:
                epochs.append([])
                continue
            if any(request.start in blocks and request.end <= blocks.stop for blocks in own_blocks):
                own.add(index)
            read = partial(_read, data.fileno(), request)
            epochs[-1].append(DiskWrite(index, request.start, request.end - request.start, read))
        return frozenset(own | {write.number for write in filesystem.redundant_writes(epochs)})


def _read(log: int, request: DiskRequest, offset: int, length: int) -> bytes:
    length = max(min(length, request.end - request.start - offset), 0)
    if request.kind is Kind.ZERO:
        return bytes(length)
    return os.pread(log, length, request.log_offset + offset)
