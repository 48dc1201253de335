"""One run of the real writer, from step 0 to wherever a fault ends it."""

import errno
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from durabench.engines.live.mirror import Mirror
from durabench.engines.timeline import Timeline
from durabench.records.errors import BadInputError
from durabench.records.schema import Action, SourceLine
from durabench.records.verdicts import Reason
from durabench.subjects.blame import NotToBlameError, Workplace, check_not_held_up
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.subjects.subject import Progress, StillRunningError, Subject
from durabench.system.linux.cache import flush_tree
from durabench.system.linux.fuse_limits import on_fuse
from durabench.system.processes.children import ChildError, ChildRaisedError
from durabench.system.processes.source_lines import source_of
from durabench.system.processes.symptoms import Symptoms, errors_named_in
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.calls import FileCall
from durabench.system.syscalls.interceptor import SyscallInterceptor, intercepted
from durabench.system.syscalls.selection import CHANGES, Selection

_POLL_S = 0.2


def save_number(progress: Progress) -> int:
    """Return which save is under way or was the last, from 1. A program's whole run is one save."""
    return progress.saves_begun or min(progress.begun_step, 1)


def saves_ended(progress: Progress) -> int:
    return progress.saves_acked + progress.saves_failed


class CallId(NamedTuple):
    """Names a call in a way that holds from one run to the next, even if threads reorder others."""

    action: Action
    #: Which rank makes it, where there are several.
    rank: int | None
    #: Reads and writes are counted within their save, since their number may vary. Other calls are
    #: counted over the whole run, since a background deletion may fall into either of two saves.
    save: int | None
    ordinal: int = 0

    @property
    def kind(self) -> tuple[object, ...]:
        """The calls among which ``ordinal`` counts."""
        return self[:3]


@dataclass(frozen=True)
class PausedCall:
    """A call that waits to be allowed or failed."""

    id: CallId
    call: FileCall
    #: How far the writer had come when it made the call.
    progress: Progress
    #: How many calls came before it.
    position: int = 0
    source: SourceLine | None = None

    @property
    def step(self) -> int:
        return self.progress.begun_step

    @property
    def save(self) -> int:
        return save_number(self.progress)

    @property
    def saves_ended(self) -> int:
        return saves_ended(self.progress)

    def __str__(self) -> str:
        rank = "" if self.id.rank is None else f" on rank {self.id.rank}"
        step = f" in step {self.step}" if self.progress.has_steps else ""
        return f"{self.call}{step}{rank}"


class Attempt:
    """A running writer, and the record of what it has done so far."""

    def __init__(
        self, writer: SyscallInterceptor, subject: Subject, directory: Path, explained: bool = True
    ) -> None:
        """Only a run that is ``explained`` has calls on its timeline, and their source lines."""
        self.writer = writer
        self.directory = directory
        #: All that is watched. For a program, ``directory`` later becomes the folder inside it.
        self._root = directory
        self.timeline = Timeline()
        #: The calls that were allowed or failed. Their count is the position on the timeline.
        self.passed: list[PausedCall] = []
        #: Where the fault struck. It is empty until the fault has.
        self.point = ""
        #: A call that was to fail no longer waited, so the writer never got the error.
        self.error_lost = False
        #: It may give the paths of each call other names, before anything sees them.
        self.renamed: Callable[[FileCall], FileCall] = lambda call: call
        #: What the writer has written, once ``prepare_to_copy`` has found that to be needed.
        self.mirror: Mirror | None = None
        self._subject = subject
        #: The call at which the fault strikes has got its answer.
        self._struck = False
        self._explained = explained
        self._seen: Counter[tuple[object, ...]] = Counter()
        #: The output only grows, so it is parsed again only when it is longer than this.
        self._parsed_bytes, self._progress = 0, subject.progress(b"")
        #: The files that were read since the last call that was neither a read nor a write.
        self._being_read: set[tuple[str, ...]] = set()

    @property
    def progress(self) -> Progress:
        if len(output := self.writer.output) != self._parsed_bytes:
            self._parsed_bytes, self._progress = len(output), self._subject.progress(bytes(output))
            self.timeline.add_output(output, len(self.passed))
        return self._progress

    @property
    def interrupted(self) -> bool:
        """Whether a signal spoilt the run by ending a paused call, which it could not do otherwise."""
        if self.error_lost or not (failure := self.writer.failure):
            return self.error_lost
        printed = errors_named_in(self.writer.output.decode(errors="replace"))
        return errno.EINTR in failure.symptoms.error_numbers | printed

    def prepare_to_copy(self) -> None:
        """Call this before the first call is released, in a run that pauses all writes on FUSE."""
        self.mirror = Mirror(self._root) if on_fuse(self._root) else None

    def copy(self, earlier: DirectoryCopy | None = None) -> DirectoryCopy:
        """Copy the directory without disturbing the writer, which must be paused or gone."""
        return self.mirror.copy(earlier) if self.mirror else DirectoryCopy.of(self._root, earlier)

    def inode_of(self, call: FileCall) -> int:
        """Return the ``inode`` that a ``copy`` gives the file of a call on a descriptor."""
        if self.mirror:
            return self.mirror.number_of(call.places[0])
        return os.stat(call.notification.first_path()).st_ino

    def calls(self) -> Iterator[PausedCall]:
        """Yield each call until the writer ends. Release one before asking for the next."""
        while not self.writer.finished:
            if paused := self.poll(_POLL_S):
                yield paused

    def poll(self, wait_s: float) -> PausedCall | None:
        try:
            call = self.writer.poll(wait_s)
        except StillRunningError:
            call, self.writer.finished = None, True
            self.writer.failure = ChildError("was still running at --timeout", Symptoms(hung=True))
        except BadInputError as error:
            # A program says so when its command fails, but here the fault may be what made it fail.
            call, self.writer.finished, self.writer.failure = (
                None,
                True,
                ChildRaisedError(str(error)),
            )
        progress = self.progress
        if call is None:
            return None
        call, ranks = self.renamed(call), progress.ranks_by_process
        rank = ranks.get(_session_of(call)) if ranks else None
        kind = (call.action, rank, save_number(progress) if call.transfers else None)
        self._seen[kind] += 1
        source = source_of(call.notification.thread_id) if self._explained else None
        return PausedCall(CallId(*kind, self._seen[kind]), call, progress, len(self.passed), source)

    def release(self, paused: PausedCall, error_number: int = 0) -> None:
        """Let the call run, or make it return ``error_number`` without running."""
        if self.mirror and not error_number:
            self.mirror.before(paused.call)
        if self.mirror and self.mirror.closes(paused.call):
            self.writer.close_early(paused.call)
            self.mirror.damage_closed_files()
        if not self.writer.fail(paused.call, error_number):
            # The call never ran. If the writer makes it again, it must get the same id.
            self._seen[paused.id.kind] -= 1
            self.error_lost |= bool(error_number) and not self._struck
            return
        self._struck = bool(self.point)
        self.passed.append(paused)
        if self._explained:
            self._add_to_timeline(paused)

    def _add_to_timeline(self, paused: PausedCall) -> None:
        call = paused.call
        if not call.transfers:
            self._being_read.clear()
        if call.action == "read":
            if call.paths in self._being_read:
                return
            self._being_read.add(call.paths)
        position, name = len(self.passed), call.notification.name
        self.timeline.add_call(call.action, call.paths, position, name, source=paused.source)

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


def attempt(
    subject: Subject,
    scratch: Path,
    strike: Strike,
    must_pause: bool = True,
    *,
    selection: Selection = CHANGES,
    prepare: Callable[[Path], None] | None = None,
    explained: bool = True,
) -> Attempt:
    """Run the writer under ``strike``, and SIGKILL it the moment that ``strike`` returns.

    Without ``must_pause``, it also runs where the kernel cannot pause calls, and none are then seen.
    ``strike`` may be given a second run, and must then start afresh. Raises ``NotToBlameError`` if the
    writer fails for a reason that is neither the fault nor its own doing. ``prepare`` makes the
    starting state in place of the subject.
    """
    directory = scratch / "live"
    place = Workplace(directory, subject.size_bytes, subject.room_bytes)
    fails_again = partial(fails_undisturbed, subject, scratch / "again")
    start = partial(_run, subject, directory, strike, must_pause, selection, prepare, explained)
    try:
        run = start(restart_calls=False)
        if run.interrupted:
            run = start(restart_calls=True)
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
    subject: Subject,
    directory: Path,
    strike: Strike,
    must_pause: bool,
    selection: Selection = CHANGES,
    prepare: Callable[[Path], None] | None = None,
    explained: bool = False,
    *,
    restart_calls: bool,
) -> Attempt:
    remove_tree(directory)
    directory.mkdir()
    if prepare:
        prepare(directory)
    else:
        subject.prepare(directory)
        flush_tree(directory)
    with intercepted(
        subject.run,
        directory,
        subject.timeout_s,
        optional=not must_pause,
        restart_calls=restart_calls,
        selection=selection,
    ) as writer:
        run = Attempt(writer, subject, directory, explained)
        strike(run)
        writer.kill()
    if writer.child.survived:
        raise NotToBlameError(
            "The writer outlived SIGKILL, as a process does that waits for a mount that has hung.",
            "Restart the mount, and run again.",
        )
    if run.mirror:
        run.mirror.damage_closed_files(writer_gone=True)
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


def fails_undisturbed(subject: Subject, directory: Path) -> bool:
    """Return whether the writer fails in one more run, with no fault."""
    try:
        run = _run(subject, directory, Attempt.run_to_end, must_pause=False, restart_calls=True)
    except ChildError:
        return True
    finally:
        remove_tree(directory)
    return run.writer.failure is not None
