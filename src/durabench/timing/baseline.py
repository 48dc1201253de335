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
from durabench.system.linux.fuse_limits import unless_refused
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
            started_s = time.perf_counter()
            _write(file.fileno(), data, in_parallel=direct and _set_size(file.fileno(), len(data)))
            written_s = time.perf_counter()
            flush_file(file.fileno())
        # The close counts as part of the flush, since some mounts finish their upload only then.
        return Raw(written_s - started_s, time.perf_counter() - written_s)
    except OSError as error:
        if direct and error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
            return None
        raise


def _set_size(descriptor: int, size_bytes: int) -> bool:
    """Return whether the size could be set. The kernel runs writes that extend a file one at a time."""
    with unless_refused():
        os.ftruncate(descriptor, size_bytes)
        return True
    return False


def _write(descriptor: int, data: memoryview, in_parallel: bool) -> None:
    def write(offset: int) -> None:
        end = min(offset + _WRITE_BYTES, len(data))
        while offset < end:
            # A mount that only streams refuses pwrite, even at the end of the file.
            part = data[offset:end]
            offset += (
                os.pwrite(descriptor, part, offset) if in_parallel else os.write(descriptor, part)
            )

    with ThreadPoolExecutor(_DIRECT_THREADS if in_parallel else 1) as threads:
        list(threads.map(write, range(0, len(data), _WRITE_BYTES)))
