"""Looks for files that pile up with each crash, because no later start or save clears them away.

In each *round* a new job starts in the same directory, finishes one save and is killed in the next. The
directory is measured between those two saves, and compared with that of a job which never crashed.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from durabench.engines.live.attempt import Attempt, attempt
from durabench.records.schema import Cell, Leak
from durabench.records.sizes import KIB
from durabench.runs.probes.call_patterns import seen
from durabench.runs.probes.starting_states import CrashPoint
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.subjects.resuming import Resuming
from durabench.subjects.strategy import StrategySubject
from durabench.subjects.subject import Progress

#: A directory that has not grown in this many rounds in a row is taken to have stopped.
_CALM_ROUNDS = 2
#: Only one that still grows after this many more rounds than it keeps checkpoints has a leak.
_MORE_ROUNDS = 8
#: A line in a log is no leak, so bytes count only from this many for each crash.
_LEAST_BYTES = 4 * KIB
_EXAMPLES = 3


@dataclass(frozen=True)
class _Usage:
    """What a directory held once a step had been acknowledged."""

    #: The newest come first.
    paths: tuple[str, ...]
    size_bytes: int

    @classmethod
    def of(cls, copy: DirectoryCopy) -> "_Usage":
        paths = sorted(copy.files, key=lambda path: -copy.files[path].time_ns)
        return cls(tuple(paths), copy.size_bytes)

    def amount(self, what: str) -> int:
        return len(self.paths) if what == "files" else self.size_bytes


class RepeatedCrashes:
    """Kills one job after another at the same point of a save."""

    def __init__(
        self, subject: StrategySubject, start: DirectoryCopy, scratch: Path, cell: Cell
    ) -> None:
        """``start`` is the directory with step 0, as the subject left it under ``scratch``."""
        self._subject, self._start, self._scratch, self._cell = subject, start, scratch, cell

    def leaks(self, point: CrashPoint, committed: bool) -> Iterator[Leak]:
        """``committed`` says that the step can be loaded at that point, and so is no leftover.

        Raises ``ChildError`` if a job fails.
        """
        crashed: dict[int, _Usage] = {}
        saved: list[int] = []
        copy = self._start
        step = 1
        for _ in range(self._subject.strategy.keeps + _MORE_ROUNDS):
            usage, copy, acked_step = self._job(copy, (step, step + 1), point)
            if step not in usage:
                return
            crashed[step] = usage[step]
            saved += [step, step + 1] if committed or acked_step > step else [step]
            # The next job goes on from the step that it can load, and so may repeat the killed save.
            step = saved[-1] + 1
            if _has_stopped(list(crashed.values())):
                return
        calm, _, _ = self._job(self._start, (*saved, saved[-1] + 1), None)
        pairs = [(usage, calm[step]) for step, usage in crashed.items() if step in calm]
        kinds: tuple[tuple[Literal["files", "bytes"], int], ...]
        kinds = ("files", 1), ("bytes", _LEAST_BYTES)
        for what, least in kinds:
            excess = [usage.amount(what) - other.amount(what) for usage, other in pairs]
            late = excess[len(excess) // 2 :]
            if len(late) > 1 and all(b - a >= least for a, b in itertools.pairwise(late)):
                yield Leak(
                    **self._cell.model_dump(),
                    what=what,
                    per="crash",
                    growth=max(excess[-1] - excess[0], 0),
                    repeats=len(excess) - 1,
                    examples=_examples(*pairs[-1]),
                )

    def _job(
        self, start: DirectoryCopy, steps: tuple[int, ...], point: CrashPoint | None
    ) -> tuple[dict[int, _Usage], DirectoryCopy, int]:
        """Save the steps, and kill the last save at the point.

        Return the usage after each earlier step, the files that are left, and the acknowledged step.
        """
        usage: dict[int, _Usage] = {}

        def strike(run: Attempt) -> None:
            usage.clear()
            run.prepare_to_copy()
            ordinals: Counter[str] = Counter()
            for paused in run.calls():
                acked_step = paused.progress.acked_step
                if seen(paused) and 0 < acked_step < paused.step:
                    if acked_step not in usage:
                        usage[acked_step] = _Usage.of(run.copy())
                    ordinals[action := paused.call.action] += 1
                    if CrashPoint(action, ordinals[action]) == point:
                        return
                run.release(paused)

        job = Resuming(self._subject, start.restore, Progress(), steps)
        run = attempt(job, self._scratch, strike, prepare=job.prepare, explained=False)
        if run.writer.failure:
            raise run.writer.failure
        return usage, DirectoryCopy.of(run.directory), run.progress.acked_step


def _has_stopped(rounds: Sequence[_Usage]) -> bool:
    if len(rounds) <= _CALM_ROUNDS:
        return False
    before, now = rounds[-1 - _CALM_ROUNDS], rounds[-1]
    return len(now.paths) <= len(before.paths) and now.size_bytes < before.size_bytes + _LEAST_BYTES


def _examples(crashed: _Usage, calm: _Usage) -> list[str]:
    """Return the oldest of the extra files, since a live checkpoint may have a random name too."""
    return [path for path in reversed(crashed.paths) if path not in calm.paths][:_EXAMPLES]
