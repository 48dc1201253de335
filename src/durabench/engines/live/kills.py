"""A real SIGKILL of the real writer, at chosen points of its progress.

A kill loses whatever the process held, and every call that it had yet to make. The page cache outlives
it, so a kill says nothing about fsync.
"""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, CallId, Strike, attempt
from durabench.engines.live.flushed_copies import unless_gone
from durabench.engines.live.points import first_of_each_step, likeliest_first, within_saves
from durabench.engines.live.states import state_of, undisturbed_state
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import Subject

#: A kill before each of these is required. So is one at each step's first call, which follows an
#: acknowledgement.
_REQUIRED_ACTIONS = ("flush", "rename", "link", "mkdir", "delete")
#: A kill just after each of these is required too, since they may leave a file empty.
_EMPTYING = ("open", "resize")
_KILLS_IN_WRITES = 2
#: Kills in mid-write fall within this part of a save, clear of its two ends.
_EARLIEST_SHARE, _LATEST_SHARE = 0.05, 0.85
_POLL_S = 0.001
_SECTOR_BYTES = 512
_MISSED = "The writer ended without reaching the point at which it was to be killed."


def every_kill(subject: Subject, scratch: Path, seed: int) -> Recording:
    """Plan a kill in the middle of writing, after the last save, and before each call."""
    rehearsal = attempt(subject, scratch, Attempt.run_to_end)
    calls = within_saves(rehearsal.passed)
    required = {paused.id for paused in calls if paused.call.action in _REQUIRED_ACTIONS}
    required |= {paused.id for paused in first_of_each_step(calls)}
    required |= {after.id for before, after in pairwise(calls) if before.call.action in _EMPTYING}

    def kill(strikes: list[Strike], required: bool) -> PlannedState:
        return PlannedState(partial(_killed, subject, scratch, strikes), required)

    first, *later = _mid_write_strikes(
        subject, rehearsal.progress.begun_step, _KILLS_IN_WRITES, seed
    )
    states = [kill(first, True), PlannedState(partial(_killed_at_end, subject, scratch), True)]
    for paused in likeliest_first(rehearsal.passed, seed):
        strike = partial(_before, wanted=paused.id)
        # Threads may take another course in any one run, so a miss gets a second try.
        states.append(kill([strike, strike], paused.id in required))
    states += [kill(strikes, False) for strikes in later]
    return Recording.of(states, rehearsal.timeline.events)


def sampled_kills(subject: Subject, scratch: Path, seed: int, count: int) -> Recording:
    """Plan a few kills spread over the writing of step 1, for a bank too large to rehearse."""

    @contextmanager
    def open_state(strikes: list[Strike]) -> Iterator[CrashState]:
        run = _first_to_strike(subject, scratch, strikes, must_pause=False)
        recording.events = max(recording.events, run.timeline.events, key=len)
        yield _state(run)

    kills = _mid_write_strikes(subject, 1, count, seed)
    recording = Recording.of([PlannedState(partial(open_state, kill), True) for kill in kills], [])
    return recording


@contextmanager
def _killed(subject: Subject, scratch: Path, strikes: list[Strike]) -> Iterator[CrashState]:
    yield _state(_first_to_strike(subject, scratch, strikes, must_pause=True))


@contextmanager
def _killed_at_end(subject: Subject, scratch: Path) -> Iterator[CrashState]:
    run = attempt(subject, scratch, Attempt.run_to_end)
    run.point = f"after step {run.progress.acked_step} was acknowledged"
    yield undisturbed_state(run)


def _first_to_strike(
    subject: Subject, scratch: Path, strikes: list[Strike], must_pause: bool
) -> Attempt:
    for strike in strikes:
        run = attempt(subject, scratch, strike, must_pause)
        if run.point or run.writer.failure:
            break
    return run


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


def _mid_write_strikes(subject: Subject, step: int, count: int, seed: int) -> list[list[Strike]]:
    """Return one kill in each equal stretch of a save, each with a strike to fall back on.

    A saver that compresses may never write the chosen share of the bank's size. It is then killed at
    its first bytes.
    """
    chance = random.Random(seed)
    stretch = (_LATEST_SHARE - _EARLIEST_SHARE) / count
    shares = [_EARLIEST_SHARE + stretch * (n + chance.random()) for n in range(count)]
    strike = partial(_in_writes, step=step, size_bytes=max(subject.size_bytes, 1))
    return [[partial(strike, share=share), partial(strike, share=0)] for share in shares]


def _in_writes(run: Attempt, step: int, share: float, size_bytes: int) -> None:
    """Strike once the files have grown by ``share`` of the bank, even inside one long write."""
    before = _files(run.directory)
    # Preallocation makes a file look written, so from then on only the bytes asked for can count.
    preallocated, asked_bytes = False, 0
    while not run.writer.finished:
        paused = run.poll(_POLL_S)
        action = paused.call.action if paused else None
        if run.progress.begun_step < step:
            before = _files(run.directory)
        elif run.progress.acked_step < step:
            written_bytes = sum(size for _, _, size in _files(run.directory) - before)
            if preallocated and action not in ("flush", "close", "rename"):
                written_bytes = min(written_bytes, asked_bytes)
            if written_bytes >= max(share * size_bytes, 1):
                run.point = f"with {min(written_bytes / size_bytes, 1):.0%} of step {step} written"
                return
            preallocated |= action == "resize"
            if paused and action == "write":
                asked_bytes += paused.call.size_bytes or size_bytes
        if paused:
            run.release(paused)


def _files(directory: Path) -> set[tuple[int, int, int]]:
    """Return each file's inode, time of change and bytes stored."""
    files = set()
    for parent, _, names in os.walk(directory):
        for name in names:
            with unless_gone():
                status = os.lstat(os.path.join(parent, name))
                # Some filesystems report no blocks at all.
                allocated_bytes = status.st_blocks * _SECTOR_BYTES or status.st_size
                files.add((status.st_ino, status.st_mtime_ns, min(status.st_size, allocated_bytes)))
    return files
