"""A strategy that saves a bank step after step, as the subject of an engine.

It prints ``begin N`` before each save, and ``ack N`` after each acknowledgement. With several ranks, a
step is acknowledged once all have acknowledged it, and each rank first prints ``rank R PID``.
"""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from durabench.banks import values
from durabench.banks.bank import Bank, ChangingTensors
from durabench.banks.fingerprint import Fingerprint
from durabench.banks.loaded import LoadedBank
from durabench.banks.spec import BankSpec
from durabench.records.sizes import MIB
from durabench.strategies.contract import Strategy, StrategySpec, wait_for_acknowledgement
from durabench.subjects.blame import Workplace
from durabench.subjects.going_on import save_despite_errors
from durabench.subjects.judgement import Judgement, without_path
from durabench.subjects.resume import RestartedJob, Shard
from durabench.subjects.script import Save, Script
from durabench.subjects.subject import Progress
from durabench.system.file_clock import wait_for_next_file_time
from durabench.system.processes.children import Channel, call_forked, time_limit_s
from durabench.system.processes.groups import barrier, call_group, forked_group
from durabench.system.processes.symptoms import harness_work

#: How long after the others a staggered rank starts its save.
_LATE_S = 0.5
#: A file takes this much more than its tensors, for headers and padding.
_OVERHEAD_FACTOR, _OVERHEAD_BYTES = 1.01, MIB


def room_bytes(strategy: StrategySpec, size_bytes: int) -> int:
    """Return the disk that a strategy needs for the checkpoints it keeps and the one it is writing."""
    checkpoints = strategy.keeps if strategy.in_place else strategy.keeps + 1
    return int(checkpoints * (size_bytes * _OVERHEAD_FACTOR + _OVERHEAD_BYTES))


def _say_nothing(line: bytes) -> None:
    pass


def save_step(
    strategy: Strategy,
    bank: ChangingTensors,
    step: int,
    say: Callable[[bytes], object] = _say_nothing,
    late_s: float = 0,
) -> None:
    """Save one step, and wait for its acknowledgement.

    While a background save runs, the tensors are overwritten, as training would overwrite them.
    """
    bank.advance(step)
    say(b"begin %d\n" % step)
    barrier()
    if late_s:
        time.sleep(late_s)
    returned = strategy.save(bank.state, step)
    with nullcontext() if returned is None else bank.poisoned():
        wait_for_acknowledgement(returned)
        barrier()
        say(b"ack %d\n" % step)


class StrategySubject:
    """A strategy that resumes from step 0, which the harness has flushed, and saves further steps."""

    def __init__(
        self,
        strategy: StrategySpec,
        bank: BankSpec,
        steps: int | None = None,
        timeout_s: float | None = None,
        hosts: tuple[int, ...] = (0,),
        staggered: bool = False,
        script: Script | None = None,
    ) -> None:
        """``hosts`` has a number for each rank. Ranks with the same number share a directory.

        ``staggered`` makes one rank late for each save, in turn. A recording shows only the order in
        which the ranks happened to run, which could hide a commit that waits for no one.
        """
        self.strategy = strategy
        self.bank = bank
        #: The saves after step 0. By default there are enough to delete a checkpoint that they wrote.
        self.script = script or Script.of_steps(strategy.keeps + 1 if steps is None else steps)
        self.steps = len(self.script.saves)
        self.timeout_s = timeout_s or time_limit_s(bank.size_bytes)
        self.size_bytes = bank.size_bytes
        # It allows for a strategy that never deletes.
        self.room_bytes = max(self.steps // strategy.keeps, 1) * room_bytes(
            strategy, bank.size_bytes
        )
        self._hosts = hosts
        self._staggered = staggered and len(hosts) > 1
        self._banks = [bank.shard(rank, len(hosts)) for rank in range(len(hosts))]
        self._fingerprints: list[Fingerprint] = []
        if not bank.source:
            # Every child that is forked from here on inherits this work.
            for tensor in bank.tensors:
                values.prepare(tensor)

    def prepare(self, directory: Path) -> None:
        def first_save(rank: int) -> Fingerprint:
            with harness_work("prepare the first save"):
                bank = Bank(self._banks[rank])
                # The fingerprint is taken before any of the strategy's code has seen the tensors.
                fingerprint = self._fingerprints[rank] if self._fingerprints else Fingerprint(bank)
                self._directory_of(rank, directory).mkdir(exist_ok=True)
            save_step(self._build(rank, directory), bank, 0)
            return fingerprint

        self._fingerprints = call_group(len(self._banks), first_save, self.timeout_s)

    def run(self, directory: Path, output: int) -> None:
        if len(self._banks) == 1:
            self._save_steps(0, directory, output)
            return

        def member(channel: Channel, rank: int) -> None:
            os.write(output, b"rank %d %d\n" % (rank, os.getpid()))
            self._save_steps(rank, directory, output)
            barrier()
            channel.send("done")

        # The ranks get time to go on once one has died, since what they then do is under test.
        with forked_group(len(self._banks), member, self.timeout_s) as group:
            group.receive(self.timeout_s * (self.steps + 2), grace_s=self.timeout_s / 2)

    def progress(self, output: bytes) -> Progress:
        progress = Progress.of(output)
        return replace(progress, in_focus=self.script.in_focus(progress.saves_begun))

    def promised(self, output: bytes) -> object:
        return Progress.of(output)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        progress = Progress.of(output)
        return self._restart(directory, progress.acked_step, range(progress.begun_step + 1))

    def _restart(
        self, directory: Path, acked_step: int, steps: Sequence[int], then_save: bool = True
    ) -> Judgement:
        self._fingerprints = self._fingerprints or call_forked(
            lambda: [Fingerprint(Bank(bank)) for bank in self._banks], self.timeout_s
        )
        shards = [
            Shard(bank, self._fingerprints[rank], self._directory_of(rank, directory))
            for rank, bank in enumerate(self._banks)
        ]
        place = Workplace(directory, self.size_bytes, self.room_bytes)
        job = RestartedJob(self.strategy, shards, self.timeout_s, place)
        judgement = job.resume(acked_step, steps, then_save)
        return replace(judgement, detail=without_path(judgement.detail, directory))

    def _save_steps(self, rank: int, directory: Path, output: int) -> None:
        strategy = self._build(rank, directory)
        bank = self._resumed_bank(rank, strategy)
        say: Callable[[bytes], object] = _say_nothing if rank else partial(os.write, output)
        numbers = itertools.count(1)
        last_step = max((save.step for save in self.script.saves), default=0)

        def make(save: Save) -> None:
            # The ranks take turns at being late. The last rank's turn falls on the last step,
            # because searches try that step first.
            late = self._staggered and rank == (save.step - last_step - 1) % len(self._banks)
            late &= self.script.in_focus(next(numbers))
            if self.script.paced:
                wait_for_next_file_time()
            try:
                save_step(strategy, bank, save.step, say, _LATE_S if late else 0)
            except Exception:
                if not save.refusable or len(self._banks) > 1:
                    raise
                say(b"failed %d\n" % save.step)

        # The other ranks would wait for ever for one whose save had raised.
        if self.script.goes_on and len(self._banks) == 1:
            save_despite_errors(self.script.saves, make, say, self.strategy.keeps + 1)
        else:
            for save in self.script.saves:
                make(save)

    def _resumed_bank(self, rank: int, strategy: Strategy) -> ChangingTensors:
        if self.script.loaded:
            return LoadedBank(self._banks[rank], strategy.load())
        self._load_before_saving(strategy)
        with harness_work("make the tensors"):
            return Bank(self._banks[rank])

    def _load_before_saving(self, strategy: Strategy) -> None:
        if not self.strategy.stateless:
            strategy.load()

    def _directory_of(self, rank: int, directory: Path) -> Path:
        return directory / f"host-{self._hosts[rank]}" if len(set(self._hosts)) > 1 else directory

    def _build(self, rank: int, directory: Path) -> Strategy:
        return self.strategy.build(self._directory_of(rank, directory), self._banks[rank].layout)
