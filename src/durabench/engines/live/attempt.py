"""One run of the real writer, from step 0 to wherever a fault ends it."""

import errno
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from durabench.engines.timeline import Timeline
from durabench.records.errors import BadInputError
from durabench.records.schema import Action
from durabench.records.verdicts import Reason
from durabench.subjects.blame import NotToBlameError, Workplace, check_not_held_up
from durabench.subjects.subject import Progress, Subject
from durabench.system.linux.cache import flush_tree
from durabench.system.processes.children import ChildError, ChildRaisedError
from durabench.system.processes.symptoms import errors_named_in
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.calls import FileCall
from durabench.system.syscalls.interceptor import SyscallInterceptor, intercepted

_POLL_S = 0.2


@dataclass(frozen=True)
class CallId:
    """Names a call in a way that holds from one run to the next, even if threads reorder others."""

    action: Action
    #: Which rank makes it, where there are several.
    rank: int | None
    #: Writes are counted within their step, since their number may vary. Other calls are counted over
    #: the whole run, since a background deletion may fall into either of two steps.
    step: int | None
    ordinal: int = 0


@dataclass(frozen=True)
class PausedCall:
    """A call that waits to be allowed or failed."""

    id: CallId
    call: FileCall
    #: How far the writer had come when it made the call.
    progress: Progress

    @property
    def step(self) -> int:
        return self.progress.begun_step

    def __str__(self) -> str:
        rank = "" if self.id.rank is None else f" on rank {self.id.rank}"
        return f"{self.call} in step {self.step}{rank}"


class Attempt:
    """A running writer, and the record of what it has done so far."""

    def __init__(self, writer: SyscallInterceptor, subject: Subject, directory: Path) -> None:
        self.writer = writer
        self.directory = directory
        self.timeline = Timeline()
        #: The calls that were allowed or failed. Their count is the position on the timeline.
        self.passed: list[PausedCall] = []
        #: Where the fault struck. It is empty until the fault has.
        self.point = ""
        #: A call that was to fail no longer waited, so the writer never got the error.
        self.error_lost = False
        self._subject = subject
        #: The call at which the fault strikes has got its answer.
        self._struck = False
        self._seen: Counter[CallId] = Counter()

    @property
    def progress(self) -> Progress:
        return self._subject.progress(bytes(self.writer.output))

    @property
    def interrupted(self) -> bool:
        """Whether a signal spoilt the run by ending a paused call, which it could not do otherwise."""
        if self.error_lost or not (failure := self.writer.failure):
            return self.error_lost
        printed = errors_named_in(self.writer.output.decode(errors="replace"))
        return errno.EINTR in failure.symptoms.error_numbers | printed

    def calls(self) -> Iterator[PausedCall]:
        """Yield each call until the writer ends. Release one before asking for the next."""
        while not self.writer.finished:
            if paused := self.poll(_POLL_S):
                yield paused

    def poll(self, wait_s: float) -> PausedCall | None:
        try:
            call = self.writer.poll(wait_s)
        except BadInputError as error:
            # A program says so when its command fails, but here the fault may be what made it fail.
            call, self.writer.finished, self.writer.failure = (
                None,
                True,
                ChildRaisedError(str(error)),
            )
        self.timeline.add_output(self.writer.output, len(self.passed))
        if call is None:
            return None
        progress = self.progress
        rank = progress.ranks_by_process.get(_session_of(call))
        kind = CallId(call.action, rank, progress.begun_step if call.action == "write" else None)
        self._seen[kind] += 1
        return PausedCall(replace(kind, ordinal=self._seen[kind]), call, progress)

    def release(self, paused: PausedCall, error_number: int = 0) -> None:
        """Let the call run, or make it return ``error_number`` without running."""
        if not self.writer.fail(paused.call, error_number):
            # The call never ran. If the writer makes it again, it must get the same id.
            self._seen[replace(paused.id, ordinal=0)] -= 1
            self.error_lost |= bool(error_number) and not self._struck
            return
        self._struck = bool(self.point)
        self.passed.append(paused)
        call = paused.call
        self.timeline.add_call(call.action, call.paths, len(self.passed), call.notification.name)

    def run_to_end(self) -> None:
        for paused in self.calls():
            self.release(paused)

    def kill_rank(self, paused: PausedCall) -> None:
        """SIGKILL the one rank that waits at this call, and let the others go on as they will."""
        for pid, rank in paused.progress.ranks_by_process.items():
            if rank == paused.id.rank:
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
        self.run_to_end()


def _session_of(call: FileCall) -> int:
    """Return the id of the rank's first process. It leads a session that its threads and children share."""
    try:
        return os.getsid(call.notification.thread_id)
    except ProcessLookupError:
        return 0


#: Follows a writer up to a fault, and sets ``Attempt.point`` if the fault strikes.
Strike = Callable[[Attempt], None]


def attempt(subject: Subject, scratch: Path, strike: Strike, must_pause: bool = True) -> Attempt:
    """Run the writer under ``strike``, and SIGKILL it the moment that ``strike`` returns.

    Without ``must_pause``, it also runs where the kernel cannot pause calls, and none are then seen.
    ``strike`` may be given a second run, and must then start afresh. Raises ``NotToBlameError`` if the
    writer fails for a reason that is neither the fault nor its own doing.
    """
    directory = scratch / "live"
    place = Workplace(directory, subject.size_bytes, subject.room_bytes)
    fails_again = partial(_fails_undisturbed, subject, scratch / "again")
    try:
        run = _run(subject, directory, strike, must_pause, restart_calls=False)
        if run.interrupted:
            run = _run(subject, directory, strike, must_pause, restart_calls=True)
            _check_restarted(run)
    except ChildError as error:
        place.check("the first save", error, fails_again)
        raise
    if failure := run.writer.failure:
        check_not_held_up("the writer", failure)
        if not run.point:
            place.check("the writer", failure, fails_again)
    return run


def _run(
    subject: Subject, directory: Path, strike: Strike, must_pause: bool, restart_calls: bool
) -> Attempt:
    remove_tree(directory)
    directory.mkdir()
    subject.prepare(directory)
    flush_tree(directory)
    with intercepted(
        subject.run,
        directory,
        subject.timeout_s,
        optional=not must_pause,
        restart_calls=restart_calls,
    ) as writer:
        run = Attempt(writer, subject, directory)
        strike(run)
        writer.kill()
    return run


def _check_restarted(run: Attempt) -> None:
    """Raise ``NotToBlameError`` if the way in which calls are paused may still have spoilt the run."""
    failure = run.writer.failure
    # A writer that counts on a signal to end a wait hangs once its calls are restarted.
    if run.error_lost or (failure and failure.symptoms.hung and not failure.symptoms.held_up):
        raise NotToBlameError(
            "The writer handles signals, and they disturb the calls that the live engine pauses.",
            "Turn off its timer, or use --engine model.",
            Reason.HARNESS_FAILED,
        )


def _fails_undisturbed(subject: Subject, directory: Path) -> bool:
    """Return whether the writer fails in one more run, with no fault."""
    try:
        run = _run(subject, directory, Attempt.run_to_end, must_pause=False, restart_calls=True)
    except ChildError:
        return True
    finally:
        remove_tree(directory)
    return run.writer.failure is not None
