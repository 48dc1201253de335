"""Times a load in a fresh process. This also verifies the save that was timed."""

import mmap
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from durabench.banks.fingerprint import Fingerprint, Loaded, raw_bytes
from durabench.banks.spec import BankSpec
from durabench.strategies.contract import StrategySpec
from durabench.system.processes.children import call_forked
from durabench.system.processes.groups import barrier
from durabench.timing.devices import placement_of
from durabench.timing.memory import MemoryMeter


@dataclass(frozen=True)
class Restored:
    """The result of one timed load."""

    #: Which step came back, or ``None`` if the loader returned nothing.
    loaded: Loaded | None
    seconds: float
    memory_bytes: int


def _touch(state: object) -> None:
    """Read a byte of every page, because a loader that only maps its file has not read it yet."""
    for tensor in state.values() if isinstance(state, Mapping) else ():
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.is_cpu:
            raw_bytes(tensor)[:: mmap.PAGESIZE].sum()


def restore(
    spec: StrategySpec,
    bank: BankSpec,
    fingerprint: Fingerprint,
    directory: Path,
    last_step: int,
    timeout_s: float,
    join_group: Callable[[], None],
) -> Restored:
    """Load from the directory in a child process, and return the time, the memory and the step.

    This does not evict the files from the page cache. For a cold load, the caller must do that
    first.
    """

    def load() -> Restored:
        join_group()
        placement = placement_of(bank)
        strategy = spec.build(directory, bank.layout)
        meter = MemoryMeter()
        barrier()
        started_s = time.perf_counter()
        state = strategy.load()
        _touch(state)
        placement.arrive(state)
        seconds = time.perf_counter() - started_s
        # The kernel counts mapped tensors together with code, so here file pages must count.
        memory_bytes = meter.peak_bytes(less_code=False)
        loaded = None if state is None else fingerprint.identify(state, range(last_step + 1))
        barrier()
        return Restored(loaded, seconds, memory_bytes)

    return call_forked(load, timeout_s)
