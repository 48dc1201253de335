"""What the subjects of the named faults have in common."""

import errno
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from durabench.banks.bank import Bank
from durabench.strategies.contract import Strategy
from durabench.subjects.script import Script
from durabench.subjects.strategy import StrategySubject, room_bytes
from durabench.system.processes.children import Channel
from durabench.system.processes.groups import barrier, forked_group
from durabench.system.processes.symptoms import harness_work, symptoms_of

#: Prints a line of the writer's output. On any rank but the first, it does nothing.
Say = Callable[[bytes], object]
#: One rank's work, given its number and the way to print.
Job = Callable[[int, Say], None]
_SHORTAGES = {errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.ENFILE, errno.EMFILE}


def is_shortage(error: BaseException) -> bool:
    """Whether the machine ran out of something. A saver gets no credit for raising such an error."""
    return bool(symptoms_of(error).error_numbers & _SHORTAGES)


class Variant(StrategySubject):
    """A subject with the strategy, bank and ranks of an ordinary one, and a job of its own."""

    def __init__(self, ordinary: StrategySubject, saves: int) -> None:
        vars(self).update(vars(ordinary))
        self.script, self.steps = Script.of_steps(saves), saves
        # A saver that the fault confuses may never delete anything.
        self.room_bytes = (saves + 1) * room_bytes(replace(self.strategy, keeps=1), self.size_bytes)

    @property
    def ranks(self) -> int:
        return len(self._banks)

    def _run_job(self, job: Job, output: int) -> None:
        """Run the job in new processes, one for each rank, and raise ``ChildError`` if it fails."""

        def member(channel: Channel, rank: int) -> None:
            if self.ranks > 1:
                os.write(output, b"rank %d %d\n" % (rank, os.getpid()))
            job(rank, (lambda line: None) if rank else partial(os.write, output))
            barrier()
            channel.send("done")

        with forked_group(self.ranks, member, self.timeout_s) as group:
            group.receive(self.timeout_s * (self.steps + 2), grace_s=self.timeout_s / 2)

    def _start(self, rank: int, directory: Path, load: bool = True) -> tuple[Strategy, Bank]:
        """Return what a job has when it starts: a new instance of the strategy, and its tensors."""
        strategy = self._build(rank, directory)
        if load and not self.strategy.stateless:
            strategy.load()
        with harness_work("make the tensors"):
            return strategy, Bank(self._banks[rank])


def steps_after(word: bytes, output: bytes) -> Sequence[int]:
    """Return the step in each whole line of the output that reads ``word N``."""
    lines = (line.split() for line in output.split(b"\n")[:-1])
    return [int(words[1]) for words in lines if len(words) == 2 and words[0] == word]
