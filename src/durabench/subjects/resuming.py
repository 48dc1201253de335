"""A job that recovers from one crash, as the subject of an engine that crashes it again.

The engine flushes a subject's starting state. So the second crash can lose only what the recovery itself
writes, and not what the first job had left in the page cache.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from durabench.subjects.judgement import Judgement
from durabench.subjects.script import Save, Script
from durabench.subjects.starting_job import StartingJob
from durabench.subjects.strategy import StrategySubject
from durabench.subjects.subject import Progress


class Resuming(StartingJob):
    """A strategy that starts on the files of a crash state, loads, and saves."""

    def __init__(
        self,
        crashed: StrategySubject,
        restore: Callable[[Path], object],
        before: Progress,
        steps: tuple[int, ...] = (),
    ) -> None:
        """``crashed`` had come as far as ``before``, and ``restore`` makes the files that it left.

        The new job saves ``steps``.
        """
        script = Script(tuple(Save(step) for step in steps))
        super().__init__(
            crashed.strategy, crashed.bank, None, crashed.timeout_s, crashed._hosts, script=script
        )
        self.room_bytes += crashed.room_bytes
        self._fingerprints = crashed._fingerprints
        self._restore, self._before = restore, before

    def prepare(self, directory: Path) -> None:
        self._restore(directory)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        # A step that the recovery loaded is no promise. Only an acknowledgement is.
        progress = self.progress(output)
        acked_step = max(self._before.acked_step, progress.acked_step)
        begun_step = max(self._before.begun_step, progress.begun_step)
        judgement = self._restart(directory, acked_step, range(begun_step + 1))
        if not judgement.verdict.unsafe:
            return judgement
        return replace(judgement, detail=f"after two crashes in a row: {judgement.detail}")

    def first_load(self, directory: Path) -> Judgement:
        """Return the verdict on what the job would load from the restored ``directory``."""
        steps = range(self._before.begun_step + 1)
        return self._restart(directory, self._before.acked_step, steps, then_save=False)
