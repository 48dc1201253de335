"""A strategy saving a bank step after step, as the subject of an engine.

Its output is a line before each save (``begin N``) and after each acknowledgement (``ack N``). With
several ranks, a step is acknowledged once all have, and each first gives its process (``rank R PID``).
"""

import os
import re
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from durabench.banks import values
from durabench.banks.bank import Bank
from durabench.banks.fingerprint import Fingerprint
from durabench.banks.spec import BankSpec
from durabench.strategies.contract import Strategy, StrategySpec, wait_for_acknowledgement
from durabench.subjects.judge import Judge, Shard, without_path
from durabench.subjects.subject import STEP_LINE, Judgement
from durabench.system.processes.children import Channel, call_forked, time_limit_s
from durabench.system.processes.groups import barrier, call_group, forked_group

_RANK = re.compile(rb"^rank ([0-9]+) ([0-9]+)\r?$", re.MULTILINE)
_LATE_S = 0.5


@dataclass(frozen=True)
class Progress:
    """The last step passed to ``save``, and the last acknowledged. Step 0 is both from the start."""

    begun_step: int = 0
    acked_step: int = 0


def progress_of(output: bytes | bytearray) -> Progress:
    last = {bytes(word): int(step) for word, step in STEP_LINE.findall(output)}
    return Progress(last.get(b"begin", 0), last.get(b"ack", 0))


def ranks_by_process(output: bytes | bytearray) -> dict[int, int]:
    return {int(pid): int(rank) for rank, pid in _RANK.findall(output)}


def save_step(
    strategy: Strategy,
    bank: Bank,
    step: int,
    say: Callable[[bytes], object] = lambda line: None,
    late_s: float = 0,
) -> None:
    """Saves until the acknowledgement, while "training" changes the tensors under a background save."""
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
    def __init__(
        self,
        strategy: StrategySpec,
        bank: BankSpec,
        steps: int | None = None,
        timeout_s: float | None = None,
        hosts: tuple[int, ...] = (0,),
        staggered: bool = False,
    ) -> None:
        """``hosts`` has a number for each rank. Ranks with the same number share a directory.

        ``staggered`` makes one rank late for each save, in turn. A recording shows only the order in
        which the ranks happened to run, which could hide a commit that waits for no one.
        """
        self.strategy = strategy
        self.bank = bank
        #: The saves after step 0. By default, enough to delete a checkpoint that this run wrote.
        self.steps = strategy.keeps + 1 if steps is None else steps
        self.timeout_s = timeout_s or time_limit_s(bank.size_bytes)
        self._hosts = hosts
        self._late_s = _LATE_S if staggered and len(hosts) > 1 else 0
        self._banks = [bank.shard(rank, len(hosts)) for rank in range(len(hosts))]
        self._fingerprints: list[Fingerprint] = []
        if not bank.source:
            for tensor in bank.tensors:
                values.prepare(tensor)

    def prepare(self, directory: Path) -> None:
        def first_save(rank: int) -> Fingerprint:
            bank = Bank(self._banks[rank])
            # Taken before any of the strategy's code has seen the tensors.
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

        # What the other ranks do once one has died is the very thing under test.
        with forked_group(len(self._banks), member, self.timeout_s) as group:
            group.receive(self.timeout_s * (self.steps + 2), grace_s=self.timeout_s / 2)

    def claim(self, output: bytes) -> Progress:
        return progress_of(output)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        self._fingerprints = self._fingerprints or call_forked(
            lambda: [Fingerprint(Bank(bank)) for bank in self._banks], self.timeout_s
        )
        shards = [
            Shard(bank, self._fingerprints[rank], self._directory_of(rank, directory))
            for rank, bank in enumerate(self._banks)
        ]
        progress = progress_of(output)
        judge = Judge(self.strategy, shards, self.timeout_s)
        judgement = judge(progress.acked_step, range(progress.begun_step + 1))
        return replace(judgement, detail=without_path(judgement.detail, directory))

    def _save_steps(self, rank: int, directory: Path, output: int) -> None:
        strategy = self._build(rank, directory)
        self._resume(strategy)
        bank = Bank(self._banks[rank])
        for step in range(1, self.steps + 1):
            # The last rank at the last step, where searches look first.
            late_s = self._late_s * (rank == (step - self.steps - 1) % len(self._banks))
            save_step(strategy, bank, step, lambda line: rank or os.write(output, line), late_s)

    def _resume(self, strategy: Strategy) -> None:
        if not self.strategy.stateless:
            strategy.load()

    def _directory_of(self, rank: int, directory: Path) -> Path:
        return directory / f"host-{self._hosts[rank]}" if len(set(self._hosts)) > 1 else directory

    def _build(self, rank: int, directory: Path) -> Strategy:
        return self.strategy.build(self._directory_of(rank, directory), self._banks[rank].layout)
