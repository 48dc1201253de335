"""The baseline: a bank's worth of bytes written and flushed with no serializer.

It shows what the storage itself can do, so that a strategy's speed can be compared with it.
"""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from durabench.banks import values
from durabench.banks.spec import TensorSpec
from durabench.checkpoint.files import flush_file
from durabench.checkpoint.io.memory import round_up
from durabench.records.sizes import MIB
from durabench.system.processes.groups import barrier

_WRITE_BYTES = 4 * MIB
_DIRECT_THREADS = 8
_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Raw:
    """The times of one baseline write."""

    write_s: float
    flush_s: float


def _filled(size_bytes: int, seed: int) -> memoryview:
    """Return page-aligned memory, as direct I/O needs, that compresses no better than a bank."""
    memory = memoryview(values.allocate(size_bytes))[:size_bytes]
    tensor = TensorSpec("raw", torch.float32, (size_bytes // 4,))
    values.fill(np.frombuffer(memory, np.uint64), tensor, np.random.default_rng(seed))
    return memory


def raw_write(path: Path, size_bytes: int, seed: int, direct: bool) -> Raw | None:
    """Time writing and flushing a new file. Return ``None`` if direct I/O is wanted but refused.

    This allocates ``size_bytes`` of memory, so run it in a child process.
    """
    if direct and not hasattr(os, "O_DIRECT"):
        return None
    data = _filled(round_up(size_bytes, _BLOCK_BYTES), seed)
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
        # The kernel runs writes that extend a file one at a time, so set the size first.
        os.ftruncate(descriptor, len(data))
    with ThreadPoolExecutor(_DIRECT_THREADS if direct else 1) as threads:
        list(threads.map(write, range(0, len(data), _WRITE_BYTES)))
    written_s = time.perf_counter()
    flush_file(descriptor)
    return Raw(written_s - started_s, time.perf_counter() - written_s)
