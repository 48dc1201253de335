"""Fails each call of the real writer in turn, with the errors that a disk, a quota or NFS can give.

The failed call has no effect, and a failed flush or close also loses all that it was to keep. A failed
close still closes the file. ``error_plan`` chooses the errors, and ``injection`` makes one happen.
"""

import errno
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.archive import captured_at
from durabench.engines.live.attempt import Attempt
from durabench.engines.live.error_plan import (
    PlannedError,
    can_be_failed,
    plan_errors,
    simpler_errors,
)
from durabench.engines.live.flushed_names import take_back
from durabench.engines.live.injection import Injection, Rehearsed, Stop
from durabench.engines.live.points import cases_of
from durabench.engines.live.runner import Runner, aims_at, unreachable_states
from durabench.engines.live.states import undisturbed_state
from durabench.records.errors import UntestableError
from durabench.records.verdicts import Verdict
from durabench.subjects.judge import CrashState
from durabench.subjects.judgement import without_path
from durabench.subjects.subject import Subject
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.selection import EVERYTHING

_BOUND = (
    "one error at every call, with a run of like reads or writes as one case, and every error that "
    "fits at each kind of call"
)
_REHEARSALS_TO_RETRY = 3
_MISSED = "The writer ended without making the call that was to fail."


def every_error(subject: Subject, scratch: Path, seed: int) -> Recording:
    runner, began_s = Runner(subject, scratch), time.monotonic()
    synchronous = False

    def rehearse(run: Attempt) -> None:
        nonlocal synchronous
        for paused in run.calls():
            synchronous = synchronous or paused.call.synchronous
            run.release(paused)

    rehearsal = runner.run(rehearse, EVERYTHING, explained=True)
    calls, unreachable = rehearsal.passed, unreachable_states(rehearsal, runner.on_fuse)
    # Pausing slows each call, so a save that starts again after an error needs more than its limit.
    limit_s = subject.timeout_s + _REHEARSALS_TO_RETRY * (time.monotonic() - began_s)
    rehearsed = Rehearsed(calls, limit_s, frozenset(paused.call.paths for paused in calls))
    cases = [case for case in cases_of(calls, seed) if can_be_failed(case.at)]
    if not (cases or unreachable):
        raise UntestableError(
            "The writer made no call under its directory that could fail.",
            "Save into the directory given to __init__.",
        )
    errors = plan_errors(cases, seed)
    if not runner.takes_snapshots:
        errors = [part for error in errors for part in _stop_by_stop(error)]
    search = _ErrorSearch(runner, rehearsed, synchronous)

    def planned(error: PlannedError) -> PlannedState:
        def smaller() -> Iterator[PlannedState]:
            return map(planned, simpler_errors(error, cases))

        return PlannedState(partial(search.open, error), error.required, smaller)

    recording = Recording.of([*map(planned, errors), *unreachable], rehearsal.timeline.events)
    same = sum(map(can_be_failed, calls)) - len(cases)
    return replace(recording, bound=_BOUND, same=same, lane=runner.lane)


def _stop_by_stop(error: PlannedError) -> list[PlannedError]:
    """Return the runs that take the place of one, where a save is too large for snapshots."""
    if error.saves_judged == 1:
        return [error]
    first = replace(error, saves_judged=1)
    parts = [first, replace(first, lasting=True), replace(error, saves_judged=2), error]
    return [part for number, part in enumerate(parts) if part not in parts[:number]]


class _ErrorSearch:
    """Turns each planned error into one crash state: the first stop that fails, or else the last."""

    def __init__(self, runner: Runner, rehearsed: Rehearsed, synchronous: bool) -> None:
        """``synchronous`` says that some writes flush their own bytes, so that all must be seen."""
        self._runner, self._rehearsed, self._synchronous = runner, rehearsed, synchronous
        #: Most errors leave the same files, so each digest is checked once under each promise.
        self._passed: dict[Hashable, list[object]] = defaultdict(list)

    @contextmanager
    def open(self, error: PlannedError) -> Iterator[CrashState]:
        yield self._state_after(error)

    def _state_after(self, error: PlannedError) -> CrashState:
        runner, at = self._runner, error.case.at
        every_write = error.lasting or self._synchronous or runner.on_fuse
        for aim in aims_at(at, self._rehearsed.calls, every_write):
            copies = runner.scratch / "copies"
            injection = Injection(error, aim.id, self._rehearsed, copies, runner.takes_snapshots)
            run = runner.run(injection.strike, aim.selection)
            if run.point:
                break
        else:
            return undisturbed_state(run, _MISSED)
        stops = injection.stops(run)
        again = injection.got_past(run) and runner.takes_snapshots and error.saves_judged != 1
        # A read that keeps giving EIO is a bad block. As under bit rot, a loader may then fall back.
        again &= not (at.call.action == "read" and error.error_number == errno.EIO)
        screened = stops if again else stops[:-1]
        unknown = [stop for stop in screened if not self._has_passed(stop)]
        failed = next((stop for stop in unknown if not self._passes(stop, run.directory)), None)
        if again and not failed:
            return self._state_after(replace(error, lasting=True, saves_judged=1))
        stop = failed or stops[-1]
        _put_in_place(stop, run.directory, restore=bool(unknown))
        return CrashState(
            run.directory,
            stop.output,
            stop.point,
            at.position + 1,
            stop.reason,
            without_path(stop.trouble, run.directory),
            stop.digest,
            captured_at(run.directory, run.passed[: stop.calls_passed], stop.point),
        )

    def _has_passed(self, stop: Stop) -> bool:
        return self._runner.subject.promised(stop.output) in self._passed[stop.digest]

    def _passes(self, stop: Stop, directory: Path) -> bool:
        subject = self._runner.subject
        _put_in_place(stop, directory, restore=True)
        verdict = subject.judge(directory, stop.output).verdict
        if verdict is Verdict.INTACT and (digest := stop.digest) is not None:
            self._passed[digest].append(subject.promised(stop.output))
        return verdict is Verdict.INTACT


def _put_in_place(stop: Stop, directory: Path, restore: bool) -> None:
    if restore and stop.snapshot:
        remove_tree(directory)
        directory.mkdir()
        stop.snapshot.restore(directory)
    take_back(stop.lost_names)
