"""One run of the real writer, from step 0 to wherever a fault ends it."""

import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from durabench.engines.timeline import Timeline
from durabench.records.schema import Action, Trial
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.subjects.judge import without_path
from durabench.subjects.strategy import Progress, progress_of, ranks_by_process
from durabench.subjects.subject import Judgement, Search
from durabench.system.linux.cache import flush_tree
from durabench.system.processes.children import ChildError
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.calls import FileCall
from durabench.system.syscalls.interceptor import SyscallInterceptor, intercepted

_T = TypeVar("_T")


@dataclass(frozen=True)
class CallId:
    """Names a call in a way that holds from one run to the next, even if threads reorder others."""

    step: int
    action: Action
    ordinal: int
    #: Which rank makes it, where there are several.
    rank: int | None = None


@dataclass(frozen=True)
class PausedCall:
    place: CallId
    call: FileCall

    def __str__(self) -> str:
        rank = "" if self.place.rank is None else f" on rank {self.place.rank}"
        return f"{self.call} in step {self.place.step}{rank}"


class Attempt:
    """Follows a gated writer, and keeps what it did."""

    def __init__(self, gate: SyscallInterceptor, directory: Path) -> None:
        self.gate = gate
        self.directory = directory
        self.timeline = Timeline()
        #: The calls that were allowed or failed. Their count is the position on the timeline.
        self.passed: list[PausedCall] = []
        #: Where the fault struck, once it has.
        self.point = ""
        self._seen: Counter[CallId] = Counter()

    @property
    def progress(self) -> Progress:
        return progress_of(self.gate.output)

    def stops(self) -> Iterator[PausedCall]:
        while not self.gate.finished:
            if stop := self.poll(0.2):
                yield stop

    def poll(self, wait_s: float) -> PausedCall | None:
        call = self.gate.poll(wait_s)
        self.timeline.add_output(self.gate.output, len(self.passed))
        if call is None:
            return None
        rank = ranks_by_process(self.gate.output).get(_session_of(call))
        kind = CallId(self.progress.begun_step, call.action, 0, rank)
        self._seen[kind] += 1
        return PausedCall(replace(kind, ordinal=self._seen[kind]), call)

    def kill_rank(self, stop: PausedCall) -> None:
        """SIGKILLs the one rank that waits at this call, and lets the others go on as they will."""
        for pid, rank in ranks_by_process(self.gate.output).items():
            if rank == stop.place.rank:
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
        self.run_to_end()

    def release(self, stop: PausedCall, error_number: int = 0) -> None:
        self.passed.append(stop)
        self.timeline.add_call(stop.call.action, stop.call.paths, len(self.passed))
        self.gate.fail(stop.call, error_number)

    def run_to_end(self) -> None:
        for stop in self.stops():
            self.release(stop)


def _session_of(call: FileCall) -> int:
    """Each rank leads a session, which its threads and children share."""
    try:
        return os.getsid(call.notification.thread_id)
    except ProcessLookupError:
        return 0


def attempt(search: Search, strike: Callable[[Attempt], None], needs_gate: bool = True) -> Attempt:
    """Runs the writer under ``strike``, and SIGKILLs it the moment that returns."""
    directory = search.scratch / "live"
    remove_tree(directory)
    directory.mkdir()
    search.subject.prepare(directory)
    flush_tree(directory)
    with intercepted(
        search.subject.run, directory, search.subject.timeout_s, optional=not needs_gate
    ) as gate:
        run = Attempt(gate, directory)
        strike(run)
        gate.kill()
    return run


def judged(search: Search, run: Attempt, failure_is_expected: bool = False) -> Judgement:
    judgement = search.subject.judge(run.directory, bytes(run.gate.output))
    if run.gate.failure is None or failure_is_expected:
        return judgement
    trouble = without_path(f"with no fault, the writer {run.gate.failure}", run.directory)
    return worsened(judgement, trouble)


def worsened(judgement: Judgement, trouble: str) -> Judgement:
    """A writer that cannot go on never passes, whatever it left."""
    if judgement.verdict is Verdict.INTACT:
        return replace(judgement, verdict=Verdict.STUCK, detail=trouble)
    return replace(judgement, detail=f"{trouble}; {judgement.detail}")


def never_saved(search: Search, error: ChildError) -> Judgement:
    detail = without_path(f"with no fault, the first save {error}", search.scratch / "live")
    return Judgement(Verdict.LOST, detail=detail)


def within_budget(search: Search, points: Iterable[_T], total: int) -> Iterator[_T]:
    """At least one, and then as many as the budget allows."""
    started_s = time.monotonic()
    budget = search.budget
    planned = min(total, budget.states or total)
    for done, point in enumerate(points):
        spent = budget.seconds is not None and time.monotonic() - started_s > budget.seconds
        if done >= planned or (done and spent):
            return
        search.progress(done, planned)
        yield point


def trial(search: Search, fault: Fault, run: Attempt, tried: int, total: int) -> Trial:
    return Trial(
        **search.cell.model_dump(),
        id=search.name,
        fault=fault,
        engine=EngineName.LIVE,
        states_tried=tried,
        states_total=total,
        events=run.timeline.events,
    )
