"""A strategy in one job of the survey, where a load may check any of its saves."""

from pathlib import Path

from durabench.subjects.judgement import Judgement
from durabench.subjects.strategy import StrategySubject
from durabench.system.processes.children import ChildError


class SurveyedSubject(StrategySubject):
    """It keeps the verdict on a load that failed, since a second try of that load might pass."""

    _failure: Judgement | None = None

    def loads(self, directory: Path, output: bytes) -> bool:
        """Return whether a fresh process loads what ``output`` has promised."""
        progress = self.progress(output)
        steps = range(progress.begun_step + 1)
        judgement = self._restart(directory, progress.acked_step, steps, then_save=False)
        self._failure = judgement if judgement.verdict.unsafe else None
        return self._failure is None

    def judge(self, directory: Path, output: bytes) -> Judgement:
        return self._failure or super().judge(directory, output)

    def ranks_refused(self, output: bytes, failure: ChildError) -> bool:
        """Return whether a job of several ranks ended because a rank raised at a repeated step."""
        progress = self.progress(output)
        under_way = self.script.saves[progress.saves_acked : progress.saves_begun]
        repeating = any(save.refusable for save in under_way)
        return len(self._banks) > 1 and repeating and str(failure).startswith("raised")

    def words_for(self, output: bytes) -> str:
        """Name the last save that has begun."""
        number = self.progress(output).saves_begun
        if not number:
            return "the job's start and its first training step"
        return self.script.words_for(number)
