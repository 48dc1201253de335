"""Times saves in a child process, which holds a bank and a strategy and saves when asked to."""

import mmap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from durabench.banks.bank import Bank
from durabench.banks.fingerprint import Fingerprint
from durabench.banks.spec import BankSpec
from durabench.strategies.contract import Strategy, StrategySpec, wait_for_acknowledgement
from durabench.system.linux.cache import disk_usage_bytes, evict_tree, flush_tree
from durabench.system.processes.children import Channel, Child, forked, readable
from durabench.system.processes.groups import barrier
from durabench.timing.devices import Placement, placement_of
from durabench.timing.memory import MemoryMeter, helpers_bytes

_DISK_POLL_S = 0.004
_POLLS_PER_MEMORY_POLL = 64
#: A save of this size makes durabench's own writer touch all of the buffers that it reuses.
_BULK_BYTES = 96 << 20


@dataclass(frozen=True)
class Saved:
    """The measurements of one save. Times count from the call to ``save``."""

    step: int
    #: Until ``save`` returned, until the step was acknowledged, and until its bytes were on stable
    #: storage.
    stall_s: float
    ack_s: float
    durable_s: float
    extra_memory_bytes: int
    phases_s: dict[str, float]
    io_mode: str
    peak_disk_bytes: int = 0


class TimedWriter:
    """The parent's handle on the child process that saves."""

    def __init__(
        self, child: Child, directory: Path, timeout_s: float, known: Fingerprint | None
    ) -> None:
        self._child = child
        self._directory = directory
        self._timeout_s = timeout_s
        taken: Fingerprint = child.receive(timeout_s)
        self.fingerprint = known or taken

    def rehearse(self, steps: range) -> None:
        """Save a small stand-in for the bank at each step, so that the next save is not the first."""
        self._child.channel.send(steps)
        self._child.receive(self._timeout_s)

    def advance(self, steps: int = 1) -> None:
        """Move the bank on, and flush and evict the files of earlier saves."""
        self._child.channel.send(steps)
        self._child.receive(self._timeout_s)

    def save(self) -> Saved:
        """Have the child save, and return once the bytes are durable.

        Meanwhile this samples the directory's size and the memory of any processes that the
        strategy started. The child could not do that without slowing the save.
        """
        self._child.channel.send("save")
        deadline_s = time.monotonic() + self._timeout_s
        disk_bytes = others_bytes = polls = 0
        while not readable([self._child.channel.fileno()], _DISK_POLL_S):
            disk_bytes = max(disk_bytes, disk_usage_bytes(self._directory))
            polls += 1
            if polls % _POLLS_PER_MEMORY_POLL == 0:
                others_bytes = max(others_bytes, helpers_bytes(self._child.pid))
                if self._child.exited() or time.monotonic() > deadline_s:
                    break
        saved: Saved = self._child.receive(max(deadline_s - time.monotonic(), 0.1))
        return replace(
            saved,
            peak_disk_bytes=max(disk_bytes, disk_usage_bytes(self._directory)),
            extra_memory_bytes=saved.extra_memory_bytes + others_bytes,
        )


def _timed_save(
    strategy: Strategy, bank: Bank, placement: Placement, directory: Path, meter: MemoryMeter
) -> Saved:
    state = placement.placed(bank.state)
    barrier()
    started_s = time.perf_counter()
    returned = strategy.save(state, bank.step)
    placement.wait()
    stall_s = ack_s = time.perf_counter() - started_s
    if returned is not None:
        wait_for_acknowledgement(returned)
        ack_s = time.perf_counter() - started_s
    # Flush even if the strategy claims to have. If it really did, this takes almost no time.
    flush_tree(directory)
    durable_s = time.perf_counter() - started_s
    phases_s = dict(getattr(strategy, "phases_s", {}))
    io_mode = str(getattr(strategy, "io_mode", ""))
    return Saved(bank.step, stall_s, ack_s, durable_s, meter.peak_bytes(), phases_s, io_mode)


def _rehearse(spec: StrategySpec, bank: Bank, directory: Path, steps: range) -> None:
    one_of_each = {tensor.dtype: (name, tensor) for name, tensor in bank.state.items()}
    state = {name: tensor.reshape(-1)[:1].clone() for name, tensor in one_of_each.values()}
    if not spec.stateless:
        # This is never written to, so it takes no memory.
        bulk_bytes = min(bank.spec.size_bytes, _BULK_BYTES)
        state["bulk"] = torch.frombuffer(
            mmap.mmap(-1, bulk_bytes, mmap.MAP_PRIVATE), dtype=torch.uint8
        )
    layout = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in state.items()}
    strategy = spec.build(directory, layout)
    for step in steps:
        wait_for_acknowledgement(strategy.save(state, step))
    flush_tree(directory)


def _serve(
    channel: Channel, spec: StrategySpec, bank_spec: BankSpec, directory: Path, digest: bool
) -> None:
    bank = Bank(bank_spec)
    fingerprint = Fingerprint(bank) if digest else None
    placement = placement_of(bank_spec)
    strategy = spec.build(directory, bank_spec.layout)
    meter = MemoryMeter()
    channel.send(fingerprint)
    while True:
        if (order := channel.receive()) == "save":
            channel.send(_timed_save(strategy, bank, placement, directory, meter))
        elif isinstance(order, range):
            _rehearse(spec, bank, directory, order)
            channel.send(None)
        else:
            bank.advance(bank.step + order)
            evict_tree(directory)
            channel.send(None)


@contextmanager
def started_saver(
    strategy: StrategySpec,
    bank: BankSpec,
    directory: Path,
    timeout_s: float,
    join_group: Callable[[], None],
    known: Fingerprint | None = None,
) -> Iterator[TimedWriter]:
    """Start the child process, yield its handle, and end the process after the block.

    ``known`` is the bank's fingerprint, if an earlier writer has taken it.
    """

    def body(channel: Channel) -> None:
        join_group()
        _serve(channel, strategy, bank, directory, digest=known is None)

    with forked(body) as child:
        yield TimedWriter(child, directory, timeout_s, known)
