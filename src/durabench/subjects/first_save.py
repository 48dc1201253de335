"""The very first save, into an empty directory, as the subject of an engine.

Other trials start from a step that the harness has flushed. That hides whatever a strategy does only
once, such as making a folder and never flushing its name.
"""

from dataclasses import replace
from pathlib import Path

from durabench.records.verdicts import Verdict
from durabench.strategies.contract import Strategy
from durabench.subjects.strategy import StrategySubject, progress_of
from durabench.subjects.subject import Judgement


class FirstSave(StrategySubject):
    def prepare(self, directory: Path) -> None:
        for rank in range(len(self._banks)):
            self._directory_of(rank, directory).mkdir(exist_ok=True)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        judgement = super().judge(directory, output)
        if not progress_of(output).acked_step:
            # Nothing was promised yet, so there is nothing to lose. Wrong values still count.
            if judgement.verdict is Verdict.LOST:
                return Judgement(Verdict.INTACT)
            judgement = replace(judgement, acked_step=None)
        if not judgement.verdict.unsafe:
            return judgement
        return replace(judgement, detail=f"in the first save of all: {judgement.detail}")

    def _resume(self, strategy: Strategy) -> None:
        """As for step 0 of any other trial, there is nothing to load."""
