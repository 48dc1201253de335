"""The bank's bytes written and flushed with no serializer: what the storage itself can do."""

import errno
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from durabench.banks import values
from durabench.banks.spec import TensorSpec
from durabench.checkpoint.files import flush_file
from durabench.records.sizes import MIB
from durabench.system.processes.groups import barrier

_WRITE_BYTES = 4 * MIB
_DIRECT_THREADS = 8
_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Raw:
    write_s: float
    flush_s: float


def _filled(size_bytes: int, seed: int) -> memoryview:
    """Page-aligned, as direct I/O needs, and no more repetitive than a bank."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    tensor = TensorSpec("raw", torch.float32, (size_bytes // 4,))
    values.fill(np.frombuffer(memory, np.uint64), tensor, np.random.default_rng(seed))
    return memoryview(memory)


def raw_write(path: Path, size_bytes: int, seed: int, direct: bool) -> Raw | None:
    """``None`` where direct I/O is refused: it never falls back. It holds a bank, so run it in a child."""
    if direct and not hasattr(os, "O_DIRECT"):
        return None
    data = _filled(-(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES, seed)
    barrier()
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | (os.O_DIRECT if direct else 0)
        with open(os.open(path, flags), "wb", buffering=0) as file:
            return _timed(file.fileno(), data, direct)
    except OSError as error:
        if direct and error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
            return None
        raise


def _timed(descriptor: int, data: memoryview, direct: bool) -> Raw:
    def write(offset: int) -> None:
        end = min(offset + _WRITE_BYTES, len(data))
        while offset < end:
            offset += os.pwrite(descriptor, data[offset:end], offset)

    started_s = time.perf_counter()
    if direct:
        # Writes that extend a file take turns. Those within its size run side by side.
        os.ftruncate(descriptor, len(data))
    with ThreadPoolExecutor(_DIRECT_THREADS if direct else 1) as threads:
        list(threads.map(write, range(0, len(data), _WRITE_BYTES)))
    written_s = time.perf_counter()
    flush_file(descriptor)
    return Raw(written_s - started_s, time.perf_counter() - written_s)
