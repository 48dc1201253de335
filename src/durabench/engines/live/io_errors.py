"""Fails each write, flush, close and rename of the real writer in turn, with ENOSPC and with EIO.

Loses: the call's effect; and after a failed flush or close, all that the file had not yet flushed.
Leaves out: errors on opening, deleting and reading.

A few states fill the disk as it really fills: one write is cut short, and all later ones of that save fail.
"""

import errno
import resource
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from durabench.engines.digests import tree_digest
from durabench.engines.live.attempt import (
    Attempt,
    PausedCall,
    attempt,
    judged,
    trial,
    within_budget,
    worsened,
)
from durabench.engines.live.flushed_copies import FlushedCopies
from durabench.engines.live.points import likeliest_first
from durabench.engines.live.replay import Keeper
from durabench.records.errors import UntestableError
from durabench.records.schema import Outcome
from durabench.records.verdicts import Fault
from durabench.subjects.judge import without_path
from durabench.subjects.subject import Findings, Judgement, Search
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.calls import FileCall

_FAILED_ACTIONS = ("write", "resize", "flush", "close", "rename")
_ERRORS = (errno.ENOSPC, errno.EIO)
_BLOCK_BYTES = 4096

_Known = dict[object, Judgement]


def every_error(search: Search) -> Findings:
    rehearsal = attempt(search, Attempt.run_to_end)
    stops = [s for s in rehearsal.passed if s.call.action in _FAILED_ACTIONS and s.place.step]
    if not stops:
        raise UntestableError(
            "The writer made no write, flush, close or rename under its directory.",
            "Save into the directory given to __init__.",
        )
    ordered = likeliest_first(stops, search.seed)
    # Every call with one error, taking turns, before any call with the other.
    plans = [
        _Plan(stop, _ERRORS[(n + turn) % 2]) for turn in (0, 1) for n, stop in enumerate(ordered)
    ]
    for n, stop in enumerate(_fillings(stops)):
        plans.insert(2 + 3 * n, _Plan(stop, errno.ENOSPC, lasting=True))
    keeper = Keeper(search)
    known: _Known = {}
    tried = 0
    for plan in within_budget(search, plans, len(plans)):
        if outcome := _try(search, plan, keeper, known):
            tried += 1
            yield outcome
    yield trial(search, Fault.IO_ERROR, rehearsal, tried, len(plans))


@dataclass(frozen=True)
class _Plan:
    stop: PausedCall
    error_number: int
    lasting: bool = False


def _fillings(stops: list[PausedCall]) -> list[PausedCall]:
    """The last save's longest write, and its last: after that, no other call would tell of it."""
    writes = [s for s in stops if (s.place.step, s.call.action) == (stops[-1].place.step, "write")]
    longest = sorted(writes, key=lambda stop: stop.call.size_bytes or 0)[-1:]
    return list(dict.fromkeys(longest + writes[-1:]))


def _cut_short(call: FileCall) -> bool:
    """Has the kernel stop this write halfway, by a limit on the size of its process's files."""
    start_bytes, half_bytes = call.offset_bytes, (call.size_bytes or 0) // 2
    if start_bytes is None or not half_bytes:
        return False
    # Direct I/O takes only whole blocks.
    limit_bytes = start_bytes + (half_bytes - half_bytes % _BLOCK_BYTES or half_bytes)
    try:
        resource.prlimit(call.notification.thread_id, resource.RLIMIT_FSIZE, (limit_bytes,) * 2)
    except OSError:
        return False
    return True


@dataclass
class _Injection:
    plan: _Plan
    side: Path
    position: int | None = None
    #: A directory's flush was failed, and not made good by another.
    entries_unflushed: bool = False

    def strike(self, run: Attempt) -> None:
        flushed = FlushedCopies(run.directory, self.side / "flushed")
        step = self.plan.stop.place.step
        for stop in run.stops():
            if self.position is not None and run.progress.begun_step > step:
                return  # The next save would paper over the damage.
            call = stop.call
            on_directory = call.action == "flush" and (run.directory / call.paths[0]).is_dir()
            if stop.place.step == step and self.plan.stop.call.action == "flush":
                self._keep_start(run)
            if stop.place == self.plan.stop.place:
                if call.action in ("flush", "close"):
                    flushed.discard(call)
                self.entries_unflushed = on_directory
                run.point = f"{errno.errorcode[self.plan.error_number]} at {stop}"
                short = self.plan.lasting and _cut_short(call)
                run.point += (
                    ", which was cut short" * short
                    + ", and at all later writes" * self.plan.lasting
                )
                run.release(stop, 0 if short else self.plan.error_number)
                self.position = len(run.passed)
                continue
            if self.plan.lasting and self.position is not None and call.action == "write":
                run.release(stop, self.plan.error_number)
                continue
            if on_directory and call.paths == self.plan.stop.call.paths:
                self.entries_unflushed = False
            flushed.before(call)
            run.release(stop)

    def _keep_start(self, run: Attempt) -> None:
        if not (self.side / "start").exists():
            shutil.copytree(run.directory, self.side / "start", symlinks=True)

    def undo_entries(self, run: Attempt) -> None:
        """What a directory had not flushed is this save's new names."""
        remove_tree(run.directory)
        shutil.copytree(self.side / "start", run.directory, symlinks=True)


def _try(search: Search, plan: _Plan, keeper: Keeper, known: _Known) -> Outcome | None:
    """``None`` if this run never made that call."""
    injection = _Injection(plan, search.scratch / "side")
    remove_tree(injection.side)
    injection.side.mkdir()
    run = attempt(search, injection.strike)
    if injection.position is None:
        return None
    hidden = run.progress.acked_step >= plan.stop.place.step
    if hidden and injection.entries_unflushed:
        injection.undo_entries(run)
    keeper.look(run)
    # ENOSPC and EIO at one call mostly leave the same files, though at other times of day.
    digest = tree_digest(run.directory, times=False)
    state = (plan.stop.place, run.progress, digest)
    if digest is None or state not in known:
        known[state] = judged(search, run, failure_is_expected=True)
    judgement = _explained(known[state], run, hidden)
    return keeper.outcome(Fault.IO_ERROR, judgement, run.point, injection.position)


def _explained(judgement: Judgement, run: Attempt, hidden: bool) -> Judgement:
    if hidden and judgement.verdict.unsafe:
        detail = f"it hid the error and acknowledged the step; {judgement.detail}"
        return replace(judgement, detail=detail)
    failure = run.gate.failure
    if failure and not str(failure).startswith("raised"):
        trouble = f"the caller never heard of the error: the writer {failure}"
        return worsened(judgement, without_path(trouble, run.directory))
    return judgement
