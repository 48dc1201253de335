"""Saves that start while an earlier one is still in the background.

An order of the saves can be forced only at their calls on the directory, and where a snapshot is copied
with torch. What else two threads do to shared memory is left to chance, in one run with no call held.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, attempt
from durabench.engines.live.named.overlap_run import (
    CallNumber,
    Course,
    Overlap,
    Steering,
    in_background,
)
from durabench.engines.live.named.planning import (
    first_middle_and_last,
    kind_of,
    only_state,
    planned,
    state_after,
)
from durabench.engines.live.runner import Runner, unreachable_states
from durabench.engines.live.states import state_of
from durabench.records.errors import UntestableError
from durabench.records.verdicts import Reason
from durabench.subjects.judge import CrashState
from durabench.subjects.named.overlap import MOST_NEWER_SAVES, OverlappingSaves
from durabench.subjects.named.variant import steps_after

_BOUND = (
    "the older save held at each kind of call while one or two newer ones run, killed after every "
    "acknowledgement and, with one, after each kind of change to a name"
)
_BLOCKING_BOUND = "one run, since each save blocks until it is done and so cannot overlap the next"
_MISSED = "The older save ended without making the call at which it was to be held."
#: No save makes this call, so a run that waits for it lists all the others.
_NO_CALL: CallNumber = ("", 0)
#: Threads may take another course in any one run, so a miss gets a second try.
_TRIES = 2


def every_overlap(subject: OverlappingSaves, scratch: Path) -> Recording:
    in_turn = attempt(subject, scratch, Attempt.run_to_end)
    if in_turn.writer.failure or not steps_after(b"background", bytes(in_turn.writer.output)):
        return only_state(in_turn, "after saves that were made one by one", _BLOCKING_BOUND)
    if subject.ranks > 1:
        raise UntestableError(
            "Background saves cannot be made to overlap with several ranks.",
            "Drop --ranks, to test the overlap in one process.",
        )
    runner = Runner(subject, scratch)
    rehearsal, course = _steered(subject, runner, Overlap(_NO_CALL))
    _check_all_seen(subject, in_turn, course)
    telling = dict(first_middle_and_last(course.background, lambda pair: kind_of(pair[1])))
    states = [planned(partial(_state, subject, runner, Overlap(None)))]
    # A shared buffer may be read before the save's first call, where no hold can reach.
    states += _states_of_hold(subject, runner, Overlap(None, pauses_in_copy=True))
    for number in list(telling)[:1]:
        queued = Overlap(number, MOST_NEWER_SAVES, pauses_in_copy=True)
        states += _states_of_hold(subject, runner, queued)
    for number, _ in course.background:
        if number in telling:
            states += _states_of_hold(subject, runner, Overlap(number))
        else:
            states.append(planned(partial(_state, subject, runner, Overlap(number)), False))
    states += unreachable_states(rehearsal)
    recording = Recording.of(states, rehearsal.timeline.events)
    recording.bound, recording.lane = _BOUND, runner.lane
    return recording


def _check_all_seen(subject: OverlappingSaves, in_turn: Attempt, course: Course) -> None:
    """Refuse a rehearsal that gave up on the older save, as its calls would then never be held."""
    output = bytes(in_turn.writer.output)
    calls = (paused for paused in in_turn.passed if paused.step == subject.older_step)
    made = {paused.call.action for paused in calls if in_background(paused, output)}
    if (made & {"write", "rename"}) - {paused.call.action for _, paused in course.background}:
        raise UntestableError(
            "A save did not finish in the background while the job did other work.",
            "If it waits before it writes, give a longer --timeout.",
        )


def _states_of_hold(
    subject: OverlappingSaves, runner: Runner, overlap: Overlap
) -> Iterator[PlannedState]:
    """Rehearse one order, and yield its end, its kills, and the states of the orders that it allows."""
    run, course = _steered(subject, runner, overlap)
    if overlap.pauses_in_copy and not course.paused_in_copy:
        return
    yield planned(partial(_state, subject, runner, overlap))
    if run.writer.failure:
        return
    is_plain = overlap == Overlap(overlap.hold)
    for number, moment in first_middle_and_last(list(enumerate(course.moments)), itemgetter(1)):
        required = is_plain or not moment.changes_a_name
        yield planned(partial(_state, subject, runner, overlap, number), required)
    if is_plain:
        if course.newer_wrote:
            yield from _states_of_hold(subject, runner, replace(overlap, older_first=True))
        if course.newer_returned:
            more = replace(overlap, newer_saves=MOST_NEWER_SAVES)
            yield from _states_of_hold(subject, runner, more)


def _state(
    subject: OverlappingSaves, runner: Runner, overlap: Overlap, kill_at: int | None = None
) -> CrashState:
    for _ in range(_TRIES):
        run, course = _steered(subject, runner, overlap, kill_at)
        if course.struck or run.writer.failure:
            return state_after(run)
    return state_of(run, Reason.FAULT_MISSED, _MISSED)


def _steered(
    subject: OverlappingSaves, runner: Runner, overlap: Overlap, kill_at: int | None = None
) -> tuple[Attempt, Course]:
    courses = []
    with ExitStack() as stack:
        reading_end, writing_end = os.pipe()
        stack.callback(os.close, reading_end)
        stack.callback(os.close, writing_end)

        def strike(run: Attempt) -> None:
            steering = Steering(run, subject, writing_end, kill_at)
            courses.append(steering.course)
            steering.follow(overlap)

        cued = subject.cued_by(reading_end, overlap.newer_saves, overlap.pauses_in_copy)
        run = attempt(cued, runner.scratch, strike, explained=overlap.hold == _NO_CALL)
    return run, courses[-1]
