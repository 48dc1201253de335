"""Runs a recovery from each starting state with no fault, and picks those that need searches of their own.

A recovery needs none if it makes the calls of an ordinary save, and its starting state is the clean
directory with nothing but leftovers added. Crashing it would then repeat the search of ordinary saves.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from durabench.engines.live.attempt import Attempt, attempt
from durabench.records.errors import UntestableError
from durabench.records.verdicts import Fault
from durabench.runs.probes.call_patterns import (
    Likeness,
    RecoveryKind,
    SeenCall,
    differences,
    same_calls,
    seen,
)
from durabench.runs.probes.starting_states import (
    CrashPoint,
    StartingState,
    ordinary_run,
    ordinary_run_in,
)
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.subjects.resuming import Resuming
from durabench.subjects.starting_job import LOADED_LINE
from durabench.subjects.strategy import StrategySubject
from durabench.system.scratch.folders import remove_tree


@dataclass(frozen=True)
class Recovery:
    """What a job did when it started on one crash state."""

    state: StartingState
    #: The step that it loaded. ``None`` means that it failed, with no second crash at all.
    loaded_step: int | None
    calls: tuple[SeenCall, ...] = ()
    #: Whether its constructor or its load changed any file.
    repairs: bool = False


class RecoverySurvey:
    """The recoveries of one strategy."""

    def __init__(self, subject: StrategySubject, scratch: Path, power_cuts: bool) -> None:
        """The subject's last save is not crashed. It shows what follows the step before.

        With ``power_cuts``, recoveries also start from the states that only a power cut leaves.
        """
        self._subject, self._scratch = subject, scratch
        # The first save has no older checkpoint beside it, and the last two have the most.
        self._steps = {1, subject.steps - 2, subject.steps - 1} - {0}
        self.run = ordinary_run(subject, scratch, self._steps)
        clean, saves = self.run.clean, self.run.calls
        self._likeness = Likeness([(calls, clean[step - 1]) for step, calls in saves.items()])
        self.recoveries = [
            self._recover(state)
            for state in self.run.states
            if power_cuts or state.fault is Fault.KILL
        ]

    def novel(self) -> Iterator[Recovery]:
        """Yield one recovery of each kind that is unlike an ordinary save. Repairs come first."""
        clean = self.run.clean
        chosen: dict[RecoveryKind, Recovery] = {}
        for recovery in sorted(self.recoveries, key=_severity, reverse=True):
            step, copy = recovery.loaded_step, recovery.state.copy
            if step is None:
                kind = RecoveryKind(recovery.state.fault)
            elif step in clean and self._is_ordinary(recovery, step):
                continue
            else:
                base, earlier = clean.get(step, copy), clean.get(step - 1)
                kind = self._likeness.kind_of(recovery.calls, copy, base, earlier)
            if not any(
                other.covers(kind) and chosen[other].repairs >= recovery.repairs for other in chosen
            ):
                chosen[kind] = recovery
        yield from sorted(chosen.values(), key=lambda recovery: not recovery.repairs)

    def untidy_points(self) -> Iterator[tuple[CrashPoint, bool]]:
        """Yield a few points at which kills leave every kind of leftover that any kill leaves.

        With each comes whether the killed save's step can already be loaded.
        """
        untidy = []
        for recovery in self.recoveries:
            state, step = recovery.state, recovery.loaded_step
            if state.point and step is not None and (clean := self.run.clean.get(step)):
                committed = step > state.progress.acked_step
                files = state.copy.files
                grown = {
                    p
                    for p, file in clean.files.items()
                    if len(files.get(p, file).data) > len(file.data)
                }
                paths = files.keys() - clean.files.keys() | grown
                kinds = {(committed, self._likeness.pattern(path)) for path in paths}
                untidy.append((kinds, state.copy.size_bytes, state.point, committed))
        covered: set[object] = set()
        for kinds, _, point, committed in sorted(untidy, key=lambda u: (-len(u[0]), -u[1])):
            if not kinds <= covered:
                covered |= kinds
                yield point, committed

    def subject_of(self, recovery: Recovery) -> Resuming:
        """Return the recovery as a subject, which can be prepared in any directory."""
        state, step = recovery.state, recovery.loaded_step
        movable = self._can_move and not state.copy.names_its_origin
        restore = state.copy.restore if movable else self._remade(state)
        next_step = (state.progress.acked_step if step is None else step) + 1
        return Resuming(self._subject, restore, state.progress, (next_step,))

    def _recover(self, state: StartingState) -> Recovery:
        step = self._loaded_step(state, state.copy.origin)
        if step is None:
            return Recovery(state, None)
        loading: list[SeenCall] = []
        saving: list[SeenCall] = []

        def strike(run: Attempt) -> None:
            del loading[:], saving[:]
            for paused in run.calls():
                if call := seen(paused):
                    (saving if LOADED_LINE in run.writer.output else loading).append(call)
                run.release(paused)

        job = Resuming(self._subject, state.copy.restore, state.progress, (step + 1,))
        run = attempt(job, self._scratch, strike, prepare=job.prepare, explained=False)
        if run.writer.failure:
            return Recovery(state, None)
        repairs = any(call.changes_files for call in loading)
        return Recovery(state, step, tuple(loading + saving if repairs else saving), repairs)

    def _loaded_step(self, state: StartingState, directory: Path) -> int | None:
        remove_tree(directory)
        directory.mkdir()
        state.copy.restore(directory)
        judgement = Resuming(self._subject, state.copy.restore, state.progress).first_load(
            directory
        )
        remove_tree(directory)
        return None if judgement.verdict.unsafe else judgement.loaded_step

    def _is_ordinary(self, recovery: Recovery, step: int) -> bool:
        clean = self.run.clean[step]
        if recovery.repairs or differences(recovery.state.copy, clean):
            return False
        return same_calls(recovery.calls, self.run.calls[step + 1], clean)

    @cached_property
    def _can_move(self) -> bool:
        """Whether a checkpoint loads under another path. It may hold its own in some encoded form."""
        working = [recovery for recovery in self.recoveries if recovery.loaded_step is not None]
        remove_tree(self.run.clean[0].origin)
        return all(
            self._loaded_step(recovery.state, self._scratch / "moved") == recovery.loaded_step
            for recovery in working[-1:]
        )

    def _remade(self, state: StartingState) -> Callable[[Path], None]:
        """Return a function that makes the state by running the writer in the directory that it is for."""
        subject, steps = self._subject, self._steps
        ordinal = [s for s in self.run.states if _place(s) == _place(state)].index(state)

        @cache
        def copy_for(directory: Path) -> DirectoryCopy:
            states = ordinary_run_in(subject, directory, steps).states
            alike = [other for other in states if _place(other) == _place(state)]
            if not alike:
                raise UntestableError(
                    f"The writer did not reach the same point again ({state.words}), and its files "
                    "hold their own path, so they cannot be copied.",
                    "Keep paths in a checkpoint relative to its directory.",
                )
            return alike[min(ordinal, len(alike) - 1)].copy

        def restore(directory: Path) -> None:
            copy_for(directory).restore(directory)

        return restore


def _place(state: StartingState) -> Hashable:
    return state.progress.begun_step, state.progress.acked_step, state.fault, state.point


def _severity(recovery: Recovery) -> tuple[bool, bool, int, int]:
    """Of like recoveries, prefer one that a kill leads to, that has most to lose, and that does most."""
    state = recovery.state
    at_stake = recovery.loaded_step == state.progress.acked_step
    return state.fault is Fault.KILL, at_stake, len(recovery.calls), state.copy.size_bytes
