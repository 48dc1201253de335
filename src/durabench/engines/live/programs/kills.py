"""Kills a program, with all its processes, at each state that its directory passes through."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, PausedCall
from durabench.engines.live.kills import killed_before, rehearse_kills, same_as_next
from durabench.engines.live.points import (
    Case,
    Role,
    cases_of,
    earlier_cases,
    kind_of,
    likeliest_first,
)
from durabench.engines.live.programs.line_kills import kills_after_lines
from durabench.engines.live.programs.lines import after_printing
from durabench.engines.live.programs.runner import ProgramRunner
from durabench.engines.live.runner import unreachable_states
from durabench.engines.live.short_writes import cut_short
from durabench.engines.live.states import state_of, undisturbed_state
from durabench.records.sizes import KIB
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import WholeProgram
from durabench.system.syscalls.selection import CHANGES, Selection

_BOUND = (
    "a kill before every call, inside the longest write of each kind and at the end; "
    "of like writes with no output between them, the first, the last and one more"
)
_LINES_BOUND = "; and a kill after the first and the last of each run of like lines of output"
_MAPS_BOUND = "; but none among the stores to its mapped files, which only the model follows"
#: The kernel looks for a SIGKILL between pages, so a shorter write may never be torn.
_LEAST_TORN_BYTES = 8 * KIB
_MISSED = "The program ended without making the write in which it was to be killed."


def every_kill_of_program(program: WholeProgram, scratch: Path, seed: int) -> Recording:
    runner, listings = ProgramRunner(program, scratch), dict[int, int]()
    rehearse = partial(rehearse_kills, listings=listings)
    rehearsal = runner.rehearse(rehearse, Selection(bypasses=True))
    calls, same = rehearsal.passed, same_as_next(rehearsal, listings)
    cases = [case for case in cases_of(calls, seed) if case.at.position not in same]

    def before(case: Case) -> PlannedState:
        return PlannedState(
            partial(_killed_before, runner, case.at, calls),
            required=case.role is not Role.SPARE,
            smaller=lambda: map(before, earlier_cases(case, cases)),
        )

    states = [PlannedState(partial(_ended, runner, len(calls)), required=True)]
    states += map(before, likeliest_first(cases, seed))
    states += [
        PlannedState(partial(_killed_inside, runner, write), required=True)
        for write in _longest_writes(calls)
    ]
    bound = _BOUND
    if rehearsal.writer.output and program.promised(b"") is not None:
        states += kills_after_lines(runner, rehearsal)
        bound += _LINES_BOUND
    if rehearsal.writer.bypasses.maps_files:
        bound += _MAPS_BOUND
    recording = Recording.of(states + unreachable_states(rehearsal), rehearsal.timeline.events)
    return replace(recording, bound=bound, same=len(calls) - len(cases))


def _longest_writes(calls: list[PausedCall]) -> list[PausedCall]:
    """Return the longest write to each kind of file, and of equals the last."""
    writes = [
        paused
        for paused in calls
        if paused.call.action == "write" and (paused.call.size_bytes or 0) >= _LEAST_TORN_BYTES
    ]
    longest: dict[Hashable, PausedCall] = {}
    for paused in sorted(writes, key=lambda paused: paused.call.size_bytes or 0):
        longest[kind_of(paused.call)] = paused
    return list(longest.values())


@contextmanager
def _ended(runner: ProgramRunner, position: int) -> Iterator[CrashState]:
    run = runner.run(Attempt.run_to_end, Selection(writes=False))
    run.point = "after the program had ended"
    yield replace(undisturbed_state(run), position=position)


@contextmanager
def _killed_before(
    runner: ProgramRunner, wanted: PausedCall, calls: list[PausedCall]
) -> Iterator[CrashState]:
    with killed_before(runner, wanted, calls) as state:
        printed = after_printing(state.output.replace(bytes(runner.directory), b"{dir}"))
        yield (
            replace(state, point=f"{state.point}, {printed}") if state.point and printed else state
        )


@contextmanager
def _killed_inside(runner: ProgramRunner, wanted: PausedCall) -> Iterator[CrashState]:
    """The kernel stops the write halfway, and the program is killed before it can act on that."""
    output = b""

    def strike(run: Attempt) -> None:
        nonlocal output
        for paused in run.calls():
            if run.point:
                return
            if paused.id == wanted.id:
                output, is_torn = bytes(run.writer.output), cut_short(paused.call)
                run.point = f"{'halfway through' if is_torn else 'before'} {paused}"
                if not is_torn:
                    return
                run.writer.before_output = run.writer.kill
            run.release(paused)

    run = runner.run(strike, CHANGES)
    if run.point:
        yield replace(state_of(run), output=output, position=wanted.position)
    else:
        yield undisturbed_state(run, _MISSED)
