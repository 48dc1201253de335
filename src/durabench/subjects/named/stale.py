"""Jobs that save low steps in a directory where an earlier run has left higher ones.

The earlier run ends at step 5000. One job then loads, goes back a few steps and saves them anew, with
other values. A second job starts from step 1, without loading. Throughout, the checkpoint that was
acknowledged last must come back, whatever its step. A save may raise, as long as nothing is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from durabench.banks.bank import Bank
from durabench.records.verdicts import Verdict
from durabench.strategies.contract import Strategy, wait_for_acknowledgement
from durabench.subjects.judgement import Judgement
from durabench.subjects.named.variant import Say, Variant, is_shortage, steps_after
from durabench.subjects.strategy import StrategySubject
from durabench.system.file_clock import wait_for_next_file_time
from durabench.system.processes.groups import barrier, call_group

_LAST_STEP = 5000
#: The earlier run saves the values of a step this much higher, so that no later save has the same.
_OTHER_VALUES = 1000


@dataclass(frozen=True)
class NewRun:
    """One job that follows the earlier run."""

    #: The words complete "A job ...".
    name: str
    steps: Sequence[int]
    loads_first: bool


class AmongStaleSteps(Variant):
    """A strategy whose directory holds higher steps than those that it saves."""

    def __init__(self, ordinary: StrategySubject) -> None:
        keeps = ordinary.strategy.keeps
        self._earlier_steps = range(_LAST_STEP - keeps + 1, _LAST_STEP + 1)
        self.new_runs = (
            NewRun("that went back a few steps", range(_LAST_STEP - keeps, _LAST_STEP + 1), True),
            NewRun("that started again from step 1", range(1, keeps + 2), False),
        )
        super().__init__(ordinary, saves=sum(len(run.steps) for run in self.new_runs))

    def prepare(self, directory: Path) -> None:
        def earlier_run(rank: int) -> None:
            self._directory_of(rank, directory).mkdir(exist_ok=True)
            strategy, bank = self._start(rank, directory, load=False)
            for step in self._earlier_steps:
                bank.advance(step + _OTHER_VALUES)
                wait_for_next_file_time()
                wait_for_acknowledgement(strategy.save(bank.state, step))
                barrier()

        call_group(self.ranks, earlier_run, self.timeout_s * len(self._earlier_steps))

    def run(self, directory: Path, output: int) -> None:
        for new_run in self.new_runs:
            self.run_one(new_run, directory, output)

    def run_one(self, new_run: NewRun, directory: Path, output: int) -> None:
        """Do one job, in processes of its own, so that it inherits no lock and no memory."""
        self._run_job(partial(self._save_low_steps, new_run, directory), output)

    def promised(self, output: bytes) -> object:
        return steps_after(b"begin", output), steps_after(b"ack", output)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        return self.judge_load(directory, output, then_save=True)

    def judge_load(self, directory: Path, output: bytes, then_save: bool) -> Judgement:
        # Each save is known by the step of its values. They are listed in the order of saving.
        earlier = [step + _OTHER_VALUES for step in self._earlier_steps]
        saves = [*earlier, *steps_after(b"begin", output)]
        acked = [*earlier, *steps_after(b"ack", output)][-1]
        # The next save could be refused, or be one more low step, unless it follows the earlier run.
        found = self._restart(directory, 0, saves, then_save=False)
        loaded = found.loaded_step
        if loaded is not None and saves.index(loaded) < saves.index(acked):
            detail = f"loaded {_named(loaded)}, but {_named(acked)} was acknowledged after it"
            found = replace(found, verdict=Verdict.ROLLED_BACK, detail=detail)
        elif then_save and loaded in earlier and not found.verdict.unsafe:
            found = self._restart(directory, 0, saves)
        if not found.detail and (refused := steps_after(b"failed", output)):
            found = replace(found, detail=f"it refused to save step {refused[0]}, and lost nothing")
        loaded_step = None if loaded is None else _step_of(loaded)
        return replace(found, acked_step=_step_of(acked), loaded_step=loaded_step)

    def _save_low_steps(self, new_run: NewRun, directory: Path, rank: int, say: Say) -> None:
        strategy, bank = self._start(rank, directory, new_run.loads_first)
        for step in new_run.steps:
            bank.advance(step)
            # Equal file times are the fault ``clock``, and must not be mistaken for this one.
            wait_for_next_file_time()
            say(b"begin %d\n" % step)
            barrier()
            refused = self._on_any_rank(_refuses(strategy, bank, step))
            say(b"%s %d\n" % (b"failed" if refused else b"ack", step))

    def _on_any_rank(self, refused: bool) -> bool:
        answers = [refused] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(answers, refused)
        return any(answers)


def _refuses(strategy: Strategy, bank: Bank, step: int) -> bool:
    try:
        wait_for_acknowledgement(strategy.save(bank.state, step))
    except Exception as error:
        if is_shortage(error):
            raise
        return True
    return False


def _step_of(values: int) -> int:
    return values - _OTHER_VALUES if values > _LAST_STEP else values


def _named(values: int) -> str:
    return f"step {_step_of(values)}" + (" of the earlier run" if values > _LAST_STEP else "")
