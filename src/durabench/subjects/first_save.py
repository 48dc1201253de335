"""The very first save, into an empty directory, as the subject of an engine.

Other trials start from an existing checkpoint, so they would miss a bug in what a strategy does only
once, such as making a folder and never flushing its name.
"""

from dataclasses import replace
from pathlib import Path

from durabench.records.verdicts import Verdict
from durabench.strategies.contract import Strategy
from durabench.subjects.judgement import Judgement
from durabench.subjects.strategy import StrategySubject


class FirstSave(StrategySubject):
    """A strategy that saves with no earlier checkpoint to resume from."""

    def prepare(self, directory: Path) -> None:
        for rank in range(len(self._banks)):
            self._directory_of(rank, directory).mkdir(exist_ok=True)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        judgement = super().judge(directory, output)
        if not self.progress(output).acked_step:
            # Nothing was promised yet, so there is nothing to lose. Wrong values still count.
            if judgement.verdict is Verdict.LOST:
                return Judgement(Verdict.INTACT)
            judgement = replace(judgement, acked_step=None)
        if not judgement.verdict.unsafe:
            return judgement
        return replace(judgement, detail=f"in the first save of all: {judgement.detail}")

    def _load_before_saving(self, strategy: Strategy) -> None:
        """There is nothing to load yet."""
