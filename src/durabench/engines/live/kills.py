"""A real SIGKILL of the real writer, at chosen points of its progress.

Loses: whatever the process held, and every call that it had yet to make.
Leaves out: the page cache, which outlives a kill. So a kill says nothing about fsync.
"""

import os
import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from durabench.engines.live.attempt import Attempt, CallId, attempt, judged, trial, within_budget
from durabench.engines.live.points import likeliest_first
from durabench.engines.live.replay import Keeper
from durabench.records.schema import Outcome
from durabench.records.verdicts import Fault
from durabench.subjects.subject import Findings, Search

_KILLS_IN_WRITES = 2
_POLL_S = 0.001


def every_kill(search: Search) -> Findings:
    """Before each call, in the middle of writing, and after the last save."""
    rehearsal = attempt(search, Attempt.run_to_end)
    last_step = rehearsal.progress.begun_step
    first, *later = (
        partial(_in_writes, step=last_step, share=share, size_bytes=search.cell.size_bytes)
        for share in _shares(_KILLS_IN_WRITES, search.seed)
    )
    calls = [
        partial(_before, place=s.place) for s in likeliest_first(rehearsal.passed, search.seed)
    ]
    strikes: list[Callable[[Attempt], None]] = [first, Attempt.run_to_end, *calls, *later]
    keeper = Keeper(search)
    tried = 0
    for strike in within_budget(search, strikes, len(strikes)):
        yield _outcome(search, attempt(search, strike), keeper)
        tried += 1
    yield trial(search, Fault.KILL, rehearsal, tried, len(strikes))


def sampled_kills(search: Search, count: int, step: int) -> Findings:
    """A few kills spread over the writing of one step, for banks too large to rehearse."""
    keeper = Keeper(search)
    runs = []
    for share in within_budget(search, _shares(count, search.seed), count):
        strike = partial(_in_writes, step=step, share=share, size_bytes=search.cell.size_bytes)
        runs.append(attempt(search, strike, needs_gate=False))
        yield _outcome(search, runs[-1], keeper)
    if runs:
        furthest = max(runs, key=lambda run: len(run.passed))
        yield trial(search, Fault.KILL, furthest, len(runs), count)


def _shares(count: int, seed: int) -> list[float]:
    """One from each equal stretch of the save, clear of its two ends."""
    chance = random.Random(seed)
    return [0.05 + 0.8 * (n + chance.random()) / count for n in range(count)]


def _outcome(search: Search, run: Attempt, keeper: Keeper) -> Outcome:
    struck = bool(run.point)
    run.point = run.point or f"after step {run.progress.acked_step} was acknowledged"
    keeper.look(run)
    judgement = judged(search, run, failure_is_expected=struck)
    return keeper.outcome(Fault.KILL, judgement, run.point, len(run.passed))


def _before(run: Attempt, place: CallId) -> None:
    for stop in run.stops():
        if stop.place == place:
            run.point = f"before {stop}"
            if place.rank is not None:
                run.point += ", which alone was killed"
                run.kill_rank(stop)
            return
        run.release(stop)


def _in_writes(run: Attempt, step: int, share: float, size_bytes: int) -> None:
    """Watches the files grow, which sees into one long write, and needs no gate."""
    before = _files(run.directory)
    # Preallocation makes a file look written, so from then on only bytes asked for can count.
    preallocated, asked_bytes = False, 0
    while not run.gate.finished:
        stop = run.poll(_POLL_S)
        action = stop.call.action if stop else None
        if run.progress.begun_step < step:
            before = _files(run.directory)
        elif run.progress.acked_step < step:
            written_bytes = sum(size for _, _, size in _files(run.directory) - before)
            if preallocated and action not in ("flush", "close", "rename"):
                written_bytes = min(written_bytes, asked_bytes)
            if written_bytes >= share * size_bytes:
                run.point = f"with {min(written_bytes / size_bytes, 1):.0%} of step {step} written"
                return
            preallocated |= action == "resize"
            if stop and action == "write":
                asked_bytes += stop.call.size_bytes or size_bytes
        if stop:
            run.release(stop)


def _files(directory: Path) -> set[tuple[int, int, int]]:
    """Each file's inode, time of change and bytes stored."""
    files = set()
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                stored_bytes = min(status.st_size, status.st_blocks * 512 or status.st_size)
                files.add((status.st_ino, status.st_mtime_ns, stored_bytes))
    return files
