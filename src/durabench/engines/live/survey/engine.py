"""Runs one job of the survey, and hands its result to the search loop as a single crash state.

A load cannot be tried beside the running writer: it might wait for the writer's lock, or tidy away the
writer's files. So the directory is copied as each save ends. Once the writer has gone, each copy is put
back at the same path and loaded in a fresh process. The state is the first copy that fails, or else the
directory as the writer left it.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from durabench.engines.engine import Examine, T
from durabench.engines.live.attempt import Attempt
from durabench.engines.live.control import control_run
from durabench.engines.live.engine import LiveEngine
from durabench.engines.live.states import state_of, undisturbed_state
from durabench.engines.live.survey.observed import ObservedCall, ObservedSave, Usage
from durabench.records.errors import UntestableError
from durabench.records.sizes import MIB, format_size
from durabench.records.verdicts import Fault
from durabench.storage.storage import Storage
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import Progress, Subject
from durabench.subjects.surveyed import SurveyedSubject
from durabench.system.linux.fuse_limits import on_fuse
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.selection import Selection

#: The copies of one job may take this much memory.
MOST_COPIED_BYTES = 256 * MIB


class _Moment(NamedTuple):
    """The directory at one moment, with all that the writer had printed, and its count of calls."""

    files: DirectoryCopy
    output: bytes
    position: int


@dataclass
class SurveyEngine(LiveEngine):
    """Makes a run with no fault, and keeps what it saw of each save."""

    #: So many of the first saves are each checked by a load. The last save always is.
    checked: int = 0
    #: The job is ended early once it has made so many calls, or its files take so many bytes.
    most_calls: float = math.inf
    most_bytes: float = math.inf
    #: It is never ended early before the ordinary trial would have ended.
    fewest_saves: int = 0
    sees_writes: bool = True
    #: It is told how many saves have been made or checked, and of how many.
    show: Callable[[int, int, str], object] = lambda done, planned, unit: None
    #: The saves that ended. There are none if the kernel cannot pause calls.
    saves: list[ObservedSave] = field(default_factory=list, init=False)
    #: With several ranks, a refusal to save a step again ends the job.
    ended_by_refusal: bool = field(default=False, init=False)

    def record(
        self, subject: Subject, fault: Fault, storage: Storage, seed: int, examine: Examine[T]
    ) -> Generator[T, None, None]:
        assert isinstance(subject, SurveyedSubject)
        watch = _Watch(self, subject)
        with storage.fresh(int(min(subject.room_bytes, 2 * self.most_bytes))) as scratch:
            # On FUSE, a copy of a file that is still open is made from its writes.
            selection = Selection(
                writes=self.sees_writes or (self.checked > 0 and on_fuse(scratch))
            )
            recording = control_run(
                subject, scratch, storage.refused, watch.follow, watch.state, selection
            )
            yield from examine(iter([recording]))


class _Watch:
    """Follows one writer to its end, and then checks the copies that it took."""

    def __init__(self, engine: SurveyEngine, subject: SurveyedSubject) -> None:
        self._engine, self._subject = engine, subject
        self._reset()

    def _reset(self) -> None:
        self._saves: list[ObservedSave] = []
        self._moments: dict[int, _Moment] = {}
        #: What was held when the last save ended, and the paths that were the last to be added or changed.
        self._usage = Usage()
        self._newest: frozenset[str] = frozenset()
        self._copied_bytes = 0
        self._enough = False

    def follow(self, run: Attempt) -> None:
        self._reset()
        if self._engine.checked:
            run.prepare_to_copy()
        run.writer.before_output = lambda: self._before_a_line(run)
        for paused in run.calls():
            if self._enough:
                return
            unseen = ("read",) if self._engine.sees_writes else ("read", "write")
            if (number := paused.progress.saves_begun) and paused.call.action not in unseen:
                self._save(number).add(ObservedCall.of(paused), paused.call.size_bytes)
            run.release(paused)

    def _save(self, number: int) -> ObservedSave:
        self._saves += [ObservedSave(newest=self._newest) for _ in range(number - len(self._saves))]
        return self._saves[number - 1]

    def _before_a_line(self, run: Attempt) -> None:
        """The writer is paused. It is about to begin a save, or to tell how one has ended."""
        engine, progress = self._engine, run.progress
        number = progress.saves_begun
        if number and number <= progress.saves_acked + progress.saves_failed:
            return
        usage = Usage.of(run.directory, run.writer.child.pid)
        if number:
            self._save(number).usage = usage
            self._enough = number >= engine.fewest_saves and (
                len(run.passed) > engine.most_calls or usage.size_bytes > engine.most_bytes
            )
            engine.show(number, self._subject.steps, "saves")
        changed = self._save(number).changed_paths & usage.files.keys() if number else set()
        added = usage.files.keys() - self._usage.files.keys()
        self._newest = frozenset(added | changed) or self._newest
        self._usage = usage
        if engine.checked and number <= engine.checked:
            self._moments[number] = self._moment(run)

    def _moment(self, run: Attempt) -> _Moment:
        earlier = self._moments[max(self._moments)].files if self._moments else None
        if self._copied_bytes + self._usage.size_bytes > MOST_COPIED_BYTES:
            raise UntestableError(
                f"Its small saves leave {format_size(self._usage.size_bytes)} of files, which is too "
                "much to copy after each save.",
                "Let it reserve less space in advance while it is tested.",
            )
        files = run.copy(earlier)
        held = {id(file.data) for file in earlier.files.values()} if earlier else set()
        self._copied_bytes += sum(
            len(file.data) for file in files.files.values() if id(file.data) not in held
        )
        return _Moment(files, bytes(run.writer.output), len(run.passed))

    def state(self, run: Attempt) -> CrashState:
        engine, output = self._engine, bytes(run.writer.output)
        endings = _endings(output)
        engine.saves = [save for save in self._saves if save.usage]
        for save, ending in zip(engine.saves, endings, strict=False):
            save.refused = ending.startswith(b"failed")
        if self._moments:
            last = DirectoryCopy.of(run.directory)
            if failed := self._first_failure(run, endings):
                return failed
            _put_back(last, run.directory)
        failure = run.writer.failure
        if failure and self._subject.ranks_refused(output, failure):
            engine.ended_by_refusal = True
            return state_of(run)
        state = undisturbed_state(run)
        if not failure:
            return state
        return replace(state, point=f"in {self._subject.words_for(output)}, with no fault")

    def _first_failure(self, run: Attempt, endings: list[bytes]) -> CrashState | None:
        for number, (files, output, position) in self._moments.items():
            output += b"".join(endings[number - 1 : number])
            _put_back(files, run.directory)
            self._engine.show(number, len(self._moments) - 1, "loads")
            if self._subject.loads(run.directory, output):
                continue
            # The loader may have changed the files, which are about to be kept for a replay.
            _put_back(files, run.directory)
            run.point = f"after {self._subject.words_for(output)}, with no fault"
            del run.passed[position:]
            _end_timeline(run, Progress.of(output))
            return replace(state_of(run), output=output)
        return None


def _endings(output: bytes) -> list[bytes]:
    """Return the line that ended each save."""
    return [line for line in output.splitlines(True) if line.startswith((b"ack ", b"failed "))]


def _end_timeline(run: Attempt, progress: Progress) -> None:
    """Drop the events of the saves that came later."""
    events = run.timeline.events
    begins = [index for index, event in enumerate(events) if event.kind == "begin"]
    del events[min(begins[progress.saves_begun :], default=len(events)) :]


def _put_back(copy: DirectoryCopy, directory: Path) -> None:
    """Make the directory hold the copy alone."""
    remove_tree(directory)
    directory.mkdir()
    copy.restore(directory)
