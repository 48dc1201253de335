"""Fails each write, flush, close and rename of the real writer in turn, with ENOSPC and with EIO.

The failed call has no effect, and a failed flush or close also loses all that the file had not yet
flushed. A failed close still closes the file. A few states fill the disk as it really fills: one write
is cut short, and all later writes of that save fail. Errors on opening, deleting and reading are left out.
"""

import errno
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, PausedCall, attempt
from durabench.engines.live.flushed_copies import FlushedCopies
from durabench.engines.live.flushed_names import FlushedNames
from durabench.engines.live.points import likeliest_first, within_saves
from durabench.engines.live.states import state_of, undisturbed_state
from durabench.records.errors import UntestableError
from durabench.records.verdicts import Reason
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import Subject
from durabench.system.processes.children import ChildRaisedError, hung
from durabench.system.processes.patience import Patience
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.calls import FileCall

_FAILED_ACTIONS = ("write", "resize", "flush", "close", "rename")
#: One error at each of these is required. So is one at each step's first write to each file.
_REQUIRED_ACTIONS = ("flush", "close", "rename")
_ERRORS = (errno.ENOSPC, errno.EIO)
#: The full disks are tried early, after this many single errors.
_ERRORS_BEFORE_FULL_DISK = 2
#: Threads may take another course in any one run, so a call that was missed gets a second try.
_TRIES = 2
_REHEARSALS_TO_RETRY = 3
_BLOCK_BYTES = 4096
_MISSED = "The writer ended without making the call that was to fail."


@dataclass(frozen=True)
class _PlannedError:
    """One call to fail, as it was seen in the rehearsal."""

    at: PausedCall
    error_number: int
    required: bool
    #: The disk stays full for the rest of the save.
    lasting: bool = False


def every_error(subject: Subject, scratch: Path, seed: int) -> Recording:
    began_s = time.monotonic()
    rehearsal = attempt(subject, scratch, Attempt.run_to_end)
    # Pausing slows each call, so a save that starts again after an error needs more than its limit.
    limit_s = subject.timeout_s + _REHEARSALS_TO_RETRY * (time.monotonic() - began_s)
    calls = [c for c in rehearsal.passed if c.call.action in _FAILED_ACTIONS and c.step]
    calls = [paused for paused in calls if paused.call.can_fail]
    if not calls:
        raise UntestableError(
            "The writer made no write, flush, close or rename under its directory.",
            "Save into the directory given to __init__.",
        )
    certain = within_saves(calls)
    writes = [paused for paused in certain if paused.call.action == "write"]
    required = {paused.id for paused in certain if paused.call.action in _REQUIRED_ACTIONS}
    required |= {paused.id for paused in _first_to_each_file(writes)}
    # Every call gets one of the two errors, in alternation, before any call gets the other.
    errors = [
        _PlannedError(paused, _ERRORS[(n + turn) % 2], turn == 0 and paused.id in required)
        for turn in (0, 1)
        for n, paused in enumerate(likeliest_first(calls, seed))
    ]
    errors[_ERRORS_BEFORE_FULL_DISK:_ERRORS_BEFORE_FULL_DISK] = [
        _PlannedError(paused, errno.ENOSPC, required=True, lasting=True)
        for paused in _disk_full_points(writes)
    ]
    states = [
        PlannedState(partial(_failed, subject, scratch, e, limit_s), e.required) for e in errors
    ]
    return Recording.of(states, rehearsal.timeline.events)


def _first_to_each_file(writes: list[PausedCall]) -> list[PausedCall]:
    return list({(paused.step, paused.call.paths): paused for paused in reversed(writes)}.values())


def _disk_full_points(writes: list[PausedCall]) -> list[PausedCall]:
    """Return the last save's longest write, and its last, after which no call would tell of it."""
    last_save = [paused for paused in writes if paused.step == writes[-1].step]
    longest = sorted(last_save, key=lambda paused: paused.call.size_bytes or 0)[-1:]
    return list({paused.id: paused for paused in longest + last_save[-1:]}.values())


@contextmanager
def _failed(
    subject: Subject, scratch: Path, error: _PlannedError, limit_s: float
) -> Iterator[CrashState]:
    for _ in range(_TRIES):
        injection = _Injection(error, scratch / "copies", limit_s)
        run = attempt(subject, scratch, injection.strike)
        if run.point:
            yield injection.state(run)
            return
    yield undisturbed_state(run, _MISSED)


class _Injection:
    """Makes one planned error happen in one run, with all the damage that a real one could do."""

    def __init__(self, error: _PlannedError, copies: Path, timeout_s: float) -> None:
        self._error, self._timeout_s = error, timeout_s
        #: A folder for copies of the files and names as they were last flushed.
        self._copies = copies
        self._step, self._position = error.at.step, 0
        self._names: FlushedNames | None = None

    def strike(self, run: Attempt) -> None:
        remove_tree(self._copies)
        self._copies.mkdir()
        flushed = FlushedCopies(run.directory, self._copies / "flushed")
        if self._error.at.call.action == "flush":
            self._names = FlushedNames(run.directory, self._copies / "names")
        # Each call is a sign of life, so a writer that retries for ever needs a limit of its own.
        retrying = Patience([run.writer.child.pid], self._timeout_s)
        for paused in run.calls():
            call = paused.call
            if not run.point:
                retrying.renew()
            elif retrying.spent():
                run.writer.failure = hung(self._timeout_s, retrying.held_up)
                return
            if run.point and paused.step > self._step:
                return  # The next save would cover up the damage.
            if paused.id == self._error.at.id and call.can_fail and not run.point:
                if call.action in ("flush", "close"):
                    flushed.discard(call)
                if self._names:
                    self._names.fail(call, paused.step)
                self._inject(run, paused)
            elif run.point and self._error.lasting and call.action == "write":
                run.release(paused, self._error.error_number)
            else:
                if self._names:
                    self._names.before(call, paused.step)
                flushed.before(call)
                run.release(paused)

    def state(self, run: Attempt) -> CrashState:
        reason, trouble, failure = None, "", run.writer.failure
        if failure and not isinstance(failure, ChildRaisedError):
            reason = Reason.WRITER_FAILED
            trouble = f"the caller never heard of the error: the writer {failure}"
        if run.progress.acked_step >= self._step:
            if self._names:
                self._names.take_back()
            if reason is None:
                reason, trouble = Reason.HID_ERROR, "it hid the error and acknowledged the step"
        return replace(state_of(run, reason, trouble), position=self._position)

    def _inject(self, run: Attempt, paused: PausedCall) -> None:
        error = self._error
        run.point = f"{errno.errorcode[error.error_number]} at {paused}"
        cut_short = error.lasting and _cut_short(paused.call)
        if cut_short:
            run.point += ", which was cut short"
        if error.lasting:
            run.point += ", and at all later writes"
        run.release(paused, 0 if cut_short else error.error_number)
        self._step, self._position = paused.step, len(run.passed)


def _cut_short(call: FileCall) -> bool:
    """Have the kernel stop this write halfway, through a limit on the size of its process's files."""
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
