"""A job that is crashed from its very start, so that faults strike its constructor and its load too.

Engines plan faults only inside a save. So the job prints the ``begin`` line of its first save before it
constructs the strategy, and all that it does from then on counts as a part of that save.
"""

import os
from pathlib import Path

from durabench.banks.bank import Bank
from durabench.subjects.strategy import StrategySubject, save_step
from durabench.system.file_clock import wait_for_next_file_time
from durabench.system.processes.groups import barrier
from durabench.system.processes.symptoms import harness_work

#: The job prints this line between its load and its first save.
LOADED_LINE = b"loaded\n"


class StartingJob(StrategySubject):
    """A strategy that is constructed, loads, and makes the saves of its script."""

    def _save_steps(self, rank: int, directory: Path, output: int) -> None:
        def say(line: bytes) -> None:
            if not rank:
                os.write(output, line)

        def say_unless_begin(line: bytes) -> None:
            if not line.startswith(b"begin"):
                say(line)

        first, *later = self.script.saves
        with harness_work("make the tensors"):
            bank = Bank(self._banks[rank])
        say(b"begin %d\n" % first.step)
        barrier()
        strategy = self._build(rank, directory)
        strategy.load()
        barrier()
        say(LOADED_LINE)
        save_step(strategy, bank, first.step, say_unless_begin)
        for save in later:
            wait_for_next_file_time()
            save_step(strategy, bank, save.step, say)
