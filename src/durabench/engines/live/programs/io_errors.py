"""Fails each call of a program in turn. It may exit with any status, but it must end."""

import errno
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.archive import captured_at
from durabench.engines.live.attempt import Attempt
from durabench.engines.live.error_plan import PlannedError, can_be_failed, errors_of, plan_errors
from durabench.engines.live.flushed_names import take_back
from durabench.engines.live.injection import Rehearsed, Stop
from durabench.engines.live.points import Case, Role, cases_of, earlier_cases, kind_of
from durabench.engines.live.programs.injection import ProgramInjection, RehearsedProgram
from durabench.engines.live.programs.lines import lines_of, shape_of
from durabench.engines.live.programs.runner import ProgramRunner
from durabench.engines.live.runner import aims_at, unreachable_states
from durabench.engines.live.states import undisturbed_state
from durabench.records.errors import UntestableError
from durabench.records.verdicts import Reason, Verdict
from durabench.subjects.judge import CrashState
from durabench.subjects.judgement import without_path
from durabench.subjects.subject import WholeProgram
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.selection import EVERYTHING

_BOUND = (
    "one error at every call, with a run of like reads or writes as one case, and every error that "
    "fits at each kind of call; each is checked at the program's end"
)
_LINES_BOUND = ", and after the first two of each kind of line that follows it"
_REHEARSALS_TO_RETRY = 3
_MISSED = "The program ended without making the call that was to fail."


def every_error_of_program(program: WholeProgram, scratch: Path, seed: int) -> Recording:
    runner, began_s = ProgramRunner(program, scratch), time.monotonic()
    rehearsal = runner.rehearse(Attempt.run_to_end, EVERYTHING)
    calls, unreachable = rehearsal.passed, unreachable_states(rehearsal, runner.on_fuse)
    limit_s = program.stall_limit_s + _REHEARSALS_TO_RETRY * (time.monotonic() - began_s)
    output = bytes(rehearsal.writer.output)
    run = Rehearsed(calls, limit_s, frozenset(paused.call.paths for paused in calls))
    renames = frozenset(kind_of(paused.call) for paused in calls if paused.call.action == "rename")
    rehearsed = RehearsedProgram(run, output, Counter(map(shape_of, lines_of(output))), renames)
    failable = {
        paused.position
        for paused in calls
        if can_be_failed(paused) or (paused.call.lists and run.opens_to_flush(paused))
    }
    cases = [case for case in cases_of(calls, seed) if case.at.position in failable]
    if not (cases or unreachable):
        raise UntestableError(
            "--run made no call under {dir} that could fail.",
            "Pass {dir} to the program, as the directory in which it saves.",
        )
    search = _ProgramErrors(runner, rehearsed)

    def planned(error: PlannedError) -> PlannedState:
        def smaller() -> Iterator[PlannedState]:
            return map(planned, _earlier(error, cases))

        return PlannedState(partial(search.open, error), error.required, smaller)

    states = [*map(planned, _errors(cases, seed)), *unreachable]
    return replace(
        Recording.of(states, rehearsal.timeline.events),
        bound=_BOUND + _LINES_BOUND if output else _BOUND,
        same=len(failable) - len(cases),
    )


def _errors(cases: list[Case], seed: int) -> Iterator[PlannedError]:
    """Plan as for one save, but require the last write of every run, since any may end a save."""
    seen: set[int] = set()
    for error in plan_errors(cases, seed, saves_known=False):
        at = error.case.at
        is_last_write = error.case.role is Role.LAST and at.call.action == "write"
        if not error.lasting and at.position not in seen:
            seen.add(at.position)
            yield replace(error, required=error.required or is_last_write)
        else:
            yield error


def _earlier(error: PlannedError, cases: list[Case]) -> Iterator[PlannedError]:
    """Yield the same error at each earlier call of its kind, and then a single one for a lasting one."""
    for case in earlier_cases(error.case, cases):
        if error.error_number in errors_of(case.at.call):
            yield replace(error, case=case)
    if error.lasting:
        yield replace(error, lasting=False)


class _ProgramErrors:
    """Turns each planned error into one crash state: the first stop that fails, or else the last."""

    def __init__(self, runner: ProgramRunner, rehearsed: RehearsedProgram) -> None:
        self._runner, self._rehearsed = runner, rehearsed
        #: The digests and promises of the stops that have passed.
        self._passed: set[tuple[Hashable, object]] = set()

    @contextmanager
    def open(self, error: PlannedError) -> Iterator[CrashState]:
        yield self._state_after(error)

    def _state_after(self, error: PlannedError) -> CrashState:
        run, injection = self._run(error)
        if not run.point:
            return undisturbed_state(run, _MISSED)
        *stops, last = injection.stops(run)
        # A read that keeps giving EIO is a bad block, and a program may then fall back.
        bad_block = error.case.at.call.action == "read" and error.error_number == errno.EIO
        again = injection.got_past(run) and not (error.lasting or bad_block)
        again &= last.reason is not Reason.WRITER_FAILED
        screened: list[tuple[int | None, Stop]] = list(enumerate(stops))
        if again:
            screened.append((None, last))
        for index, stop in screened:
            if not self._passes(error, index, stop):
                return self._state_at(error, run, self._in_place(error, index, stop))
        if again:
            return self._state_after(replace(error, lasting=True, saves_judged=2))
        if not stops:
            take_back(last.lost_names)
            return self._state_at(error, run, last)
        return self._state_at(error, run, self._in_place(error, None, last))

    def _run(
        self, error: PlannedError, last_stop: int | None = None
    ) -> tuple[Attempt, ProgramInjection]:
        runner = self._runner
        # Every write is paused, since the program may print through any descriptor.
        for aim in aims_at(error.case.at, self._rehearsed.run.calls, every_write=True):
            copies, snapshots = runner.scratch / "copies", runner.takes_snapshots
            injection = ProgramInjection(
                error, aim.id, self._rehearsed, copies, snapshots and last_stop is None, last_stop
            )
            run = runner.run(injection.strike, aim.selection)
            if run.point:
                break
        return run, injection

    def _passes(self, error: PlannedError, index: int | None, stop: Stop) -> bool:
        program, digest = self._runner.subject, stop.digest
        if (digest, program.promised(stop.output)) in self._passed:
            return True
        stop = self._in_place(error, index, stop)
        if program.judge(self._runner.directory, stop.output).verdict is not Verdict.INTACT:
            return False
        if digest is not None:
            self._passed.add((digest, program.promised(stop.output)))
        return True

    def _in_place(self, error: PlannedError, index: int | None, stop: Stop) -> Stop:
        """Put a stop's files in the directory. One with no snapshot takes a run of its own.

        ``index`` is its place among the stops, or ``None`` for the program's end.
        """
        if stop.snapshot:
            root = self._runner.directory.parent
            remove_tree(root)
            root.mkdir()
            stop.snapshot.restore(root)
        else:
            run, injection = self._run(error, index)
            if not run.point:
                raise UntestableError(_MISSED, "Make each run of it do the same work.")
            stop = injection.stops(run)[-1]
        take_back(stop.lost_names)
        return stop

    def _state_at(self, error: PlannedError, run: Attempt, stop: Stop) -> CrashState:
        return CrashState(
            run.directory,
            stop.output,
            stop.point,
            error.case.at.position + 1,
            stop.reason,
            without_path(stop.trouble, run.directory),
            stop.digest,
            captured_at(run.directory, run.passed[: stop.calls_passed], stop.point),
        )
