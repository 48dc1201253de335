"""A job whose clock goes back before each save.

The machine's clock is never changed. This module sets back what Python code in the writer reads:
``time.time``, ``time.time_ns`` and the local time. The engine sets back the times of the files.
"""

import copy
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

from durabench.subjects.judgement import Judgement
from durabench.subjects.named.variant import Say, Variant
from durabench.subjects.strategy import StrategySubject, save_step

_MINUTES_BACK = 30
NS_BACK_PER_SAVE = _MINUTES_BACK * 60 * 10**9


class SteppedClock(Variant):
    """A strategy that makes each save at an earlier time than the one before."""

    def __init__(self, ordinary: StrategySubject) -> None:
        # A wrong deletion shows only once more checkpoints have been saved than are kept.
        super().__init__(ordinary, saves=ordinary.strategy.keeps + 2)

    def ending_after(self, saves: int) -> "SteppedClock":
        shorter = copy.copy(self)
        shorter.steps = saves
        return shorter

    def run(self, directory: Path, output: int) -> None:
        self._run_job(partial(self._save_ever_earlier, directory), output)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        judgement = super().judge(directory, output)
        if not judgement.verdict.unsafe:
            return judgement
        return replace(judgement, detail=f"{judgement.detail}; it may order checkpoints by time")

    def _save_ever_earlier(self, directory: Path, rank: int, say: Say) -> None:
        clock = _ProcessClock()
        strategy, bank = self._start(rank, directory)
        for step in range(1, self.steps + 1):
            clock.step_back()
            save_step(strategy, bank, step, say)


class _ProcessClock:
    """Stands in for the wall clock in this process, which must be a child that ends with the job."""

    def __init__(self) -> None:
        self._steps = 0
        self._minutes_west = -time.localtime().tm_gmtoff // 60
        true_ns = time.time_ns

        def time_ns() -> int:
            return true_ns() - self._steps * NS_BACK_PER_SAVE

        _replace_everywhere(time.time_ns, time_ns)
        _replace_everywhere(time.time, lambda: time_ns() / 1e9)

    def step_back(self) -> None:
        self._steps += 1
        # ``datetime.now`` and ``strftime`` read the clock in C, but they follow the time zone.
        hours, minutes = divmod(abs(west := self._minutes_west + self._steps * _MINUTES_BACK), 60)
        os.environ["TZ"] = f"LOC{'-' if west < 0 else '+'}{hours}:{minutes:02}"
        time.tzset()


def _replace_everywhere(function: Callable[[], object], stand_in: Callable[[], object]) -> None:
    """Replace a function of ``time``, also in each module that has imported it by name."""
    # A class may keep it as an attribute, where a plain function would become a method.
    unbound, name = staticmethod(stand_in), function.__name__
    for module in list(sys.modules.values()):
        # A lazy module's class may import something at any look-up.
        if type(module) is ModuleType and vars(module).get(name) is function:
            setattr(module, name, unbound)
