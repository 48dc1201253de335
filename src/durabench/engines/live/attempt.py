"""One run of the real writer, from step 0 to wherever a fault ends it."""

import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from durabench.engines.timeline import Timeline
from durabench.records.errors import BadInputError
from durabench.records.schema import Action
from durabench.subjects.subject import Progress, Subject
from durabench.system.linux.cache import flush_tree
from durabench.system.processes.children import ChildRaisedError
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
        self._subject = subject
        self._seen: Counter[CallId] = Counter()

    @property
    def progress(self) -> Progress:
        return self._subject.progress(bytes(self.writer.output))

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
        self.passed.append(paused)
        self.timeline.add_call(paused.call.action, paused.call.paths, len(self.passed))
        self.writer.fail(paused.call, error_number)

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
    """
    directory = scratch / "live"
    remove_tree(directory)
    directory.mkdir()
    subject.prepare(directory)
    flush_tree(directory)
    with intercepted(subject.run, directory, subject.timeout_s, optional=not must_pause) as writer:
        run = Attempt(writer, subject, directory)
        strike(run)
        writer.kill()
    return run
