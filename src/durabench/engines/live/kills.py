"""A real SIGKILL of the real writer, at chosen points of its progress.

A kill loses whatever the process held, and every call that it had yet to make. The page cache outlives
it, so a kill says nothing about fsync.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, CallId, PausedCall, Strike, attempt, save_number
from durabench.engines.live.flushed_copies import unless_gone
from durabench.engines.live.mid_write import mid_write_strikes
from durabench.engines.live.points import Case, cases_of, likeliest_first
from durabench.engines.live.runner import Runner, aims_at, unreachable_states
from durabench.engines.live.states import state_of, undisturbed_state
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import Subject
from durabench.system.syscalls.selection import CHANGES, Selection

_BOUND = "every state that the directory passes through, with a run of like writes as one case"
#: These leave the directory as it is, as far as a kill can show.
_IDLE_ACTIONS = ("flush", "close")
_MISSED = "The writer ended without reaching the point at which it was to be killed."


def every_kill(subject: Subject, scratch: Path, seed: int) -> Recording:
    """Plan a kill in the middle of each save's writing, after the last save, and before each call."""
    runner, listings = Runner(subject, scratch), dict[int, int]()
    rehearse = partial(rehearse_kills, listings=listings)
    rehearsal = runner.run(rehearse, Selection(bypasses=True), explained=True)
    calls = rehearsal.passed
    wanted = {paused.position for paused in calls if paused.progress.in_focus}
    # The first call after a save shows what that save left, even if the next is not under test.
    wanted |= {paused.position + 1 for paused in calls[:-1] if paused.progress.in_focus}
    distinct = wanted - same_as_next(rehearsal, listings)
    cases = [case for case in cases_of(calls, seed) if case.at.position in distinct]

    def before(case: Case) -> PlannedState:
        return PlannedState(
            partial(killed_before, runner, case.at, calls),
            required=case.certain and case.stands_for_its_run,
            smaller=lambda: map(before, filter(case.comes_earlier, cases)),
        )

    def in_writes(save: int) -> list[PlannedState]:
        earlier = [other for other in writing if other < save]
        return [
            PlannedState(
                partial(_killed_in_writes, runner, strikes),
                required=number == 0,
                smaller=lambda: (in_writes(other)[0] for other in earlier),
            )
            for number, strikes in enumerate(mid_write_strikes(subject.size_bytes, save, 2, seed))
        ]

    writing = _saves_that_write(rehearsal)
    mid_writes = [state for save in reversed(writing) for state in in_writes(save)]
    states = [*mid_writes[:1], PlannedState(partial(_killed_at_end, runner, len(calls)), True)]
    states += [*map(before, likeliest_first(cases, seed)), *mid_writes[1:]]
    recording = Recording.of(states + unreachable_states(rehearsal), rehearsal.timeline.events)
    return replace(recording, bound=_BOUND, same=len(wanted) - len(cases), lane=runner.lane)


def sampled_kills(subject: Subject, scratch: Path, seed: int, count: int) -> Recording:
    """Plan a few kills spread over the writing of step 1, for a bank too large to rehearse."""

    @contextmanager
    def open_state(strikes: list[Strike]) -> Iterator[CrashState]:
        for strike in strikes:
            run = attempt(subject, scratch, strike, must_pause=False)
            if _settled(run):
                break
        recording.events = max(recording.events, run.timeline.events, key=len)
        yield _state(run)

    kills = mid_write_strikes(subject.size_bytes, 1, count, seed)
    recording = Recording.of([PlannedState(partial(open_state, kill), True) for kill in kills], [])
    recording.bound = "a sample of moments in the writing of one save"
    return recording


def rehearse_kills(run: Attempt, listings: dict[int, int]) -> None:
    """Let the writer run, and note how its directory looks before and after each idle call."""
    listings.clear()
    for paused in run.calls():
        if any(each.call.action in _IDLE_ACTIONS for each in (paused, *run.passed[-1:])):
            listings[paused.position] = _listing(run.directory)
        run.release(paused)


def _listing(directory: Path) -> int:
    """Return a hash of the names, sizes and times, which shows the work of calls that are not paused."""
    entries = []
    for parent, folders, files in os.walk(directory):
        for name in folders + files:
            with unless_gone():
                status = os.lstat(os.path.join(parent, name))
                entries.append((parent, name, status.st_mode, status.st_size, status.st_ctime_ns))
    return hash(frozenset(entries))


def same_as_next(rehearsal: Attempt, listings: dict[int, int]) -> set[int]:
    """Return the positions of the calls before which a kill leaves what one before the next call does.

    That cannot be known if stores to a map change the files, or if threads may take another order.
    """
    if rehearsal.writer.bypasses.maps_files:
        return set()
    threads: dict[int, set[int]] = defaultdict(set)
    for paused in rehearsal.passed:
        threads[paused.save].add(paused.call.notification.thread_id)
    return {
        this.position
        for this, following in pairwise(rehearsal.passed)
        if this.call.action in _IDLE_ACTIONS
        and (this.save, this.saves_ended) == (following.save, following.saves_ended)
        and this.progress.printed_bytes == following.progress.printed_bytes
        and len(threads[this.save]) == 1
        and listings[this.position] == listings[following.position]
    }


def _saves_that_write(rehearsal: Attempt) -> list[int]:
    """Return the saves under test that were seen to write, or else the last, which may write unseen."""
    in_saves = [p for p in rehearsal.passed if p.progress.in_focus and p.saves_ended < p.save]
    written_bytes: Counter[int] = Counter()
    for paused in in_saves:
        if paused.call.action == "write":
            written_bytes[paused.save] += paused.call.size_bytes or 1
    # A save that writes next to nothing may be over before any of its files is seen to grow.
    most_bytes = max(written_bytes.values(), default=0)
    writing = [save for save, size_bytes in written_bytes.items() if 2 * size_bytes > most_bytes]
    if not rehearsal.passed and rehearsal.progress.in_focus:
        return [save for save in [save_number(rehearsal.progress)] if save]
    return writing or [paused.save for paused in in_saves[-1:]]


@contextmanager
def killed_before(
    runner: Runner, wanted: PausedCall, calls: list[PausedCall]
) -> Iterator[CrashState]:
    for aim in aims_at(wanted, calls):
        run = runner.run(partial(_before, wanted=aim.id), aim.selection)
        if _settled(run):
            break
    yield replace(_state(run), position=wanted.position)


@contextmanager
def _killed_in_writes(runner: Runner, strikes: list[Strike]) -> Iterator[CrashState]:
    for strike in strikes:
        run = runner.run(strike, CHANGES)
        if _settled(run):
            break
    yield _state(run)


@contextmanager
def _killed_at_end(runner: Runner, position: int) -> Iterator[CrashState]:
    run = runner.run(Attempt.run_to_end, Selection(writes=False))
    run.point = f"after step {run.progress.acked_step} was acknowledged"
    yield replace(undisturbed_state(run), position=position)


def _settled(run: Attempt) -> bool:
    """Return whether the kill struck or the writer failed, so that a second try would add nothing."""
    return bool(run.point or run.writer.failure)


def _state(run: Attempt) -> CrashState:
    return state_of(run) if run.point else undisturbed_state(run, _MISSED)


def _before(run: Attempt, wanted: CallId) -> None:
    for paused in run.calls():
        if paused.id == wanted:
            run.point = f"before {paused}"
            if wanted.rank is not None:
                run.point += ", which alone was killed"
                run.kill_rank(paused)
            return
        run.release(paused)
