"""Kills and power cuts that may happen on any filesystem, derived from one recorded run.

Loses: any data, size or name that no finished flush covers.
Leaves out: what the program would have done had its threads met in another order, stores through mmap,
and filesystems or drives that lose what they were asked to flush.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from durabench.engines.model import disk, plans, recording, replay, wording
from durabench.engines.model.persistence import History
from durabench.engines.model.recorder import record
from durabench.engines.model.states import Item, ModelledState, fingerprint, tree
from durabench.engines.model.trace import DIRECTORY_NAME, CallTrace, Flush, Operation, Print
from durabench.engines.model.trace_builder import unmodelled
from durabench.records.errors import UntestableError
from durabench.records.schema import Note, Outcome, Trial
from durabench.records.sizes import MIB
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.subjects.subject import Budget, Findings, Judgement, Search, Subject
from durabench.system.processes.children import ChildError
from durabench.system.scratch.folders import remove_tree

#: With no budget: the usual number of states, that for a run of little data, and the most of all.
_USUAL_STATES = {Fault.KILL: 40, Fault.POWER_CUT: 80}
_SMALL_RUN_STATES, _SMALL_RUN_BYTES = 400, MIB
_MOST_STATES = 1000
#: Recording may use up a short time budget, and one state alone would tell too little.
_FEWEST_STATES = 6
#: A recording of more data than this is kept only once a state has failed.
_ALWAYS_KEPT_BYTES = 32 * MIB
_PROBE_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Run:
    """A recorded run whose trace is known to give the real directory."""

    #: With the directory's path taken out of the output, so that no result or recording holds it.
    history: History
    #: As it was printed, for the judge.
    verbatim: CallTrace
    data: BinaryIO
    root: Path

    def build(self, items: list[Item]) -> Path:
        """Puts a state where the run's own directory was."""
        remove_tree(self.root)
        disk.build(items, self.data, self.root)
        return self.root / DIRECTORY_NAME


def check_available() -> None:
    """Raises ``UntestableError``, with the remedy, unless a run can really be recorded here."""
    with tempfile.TemporaryDirectory(prefix="durabench-probe-") as folder:
        root = Path(folder, "root")
        root.mkdir()
        try:
            record(lambda _: (root / "probe").touch(), root, Path(folder, "data"), _PROBE_TIMEOUT_S)
        except ChildError as error:
            raise UntestableError(
                f"System calls cannot be recorded here (a test process {error}).",
                "Run outside any sandbox that forbids ptrace or seccomp.",
            ) from None


def power_cuts(search: Search) -> Findings:
    return _findings(search, Fault.POWER_CUT, plans.power_cuts)


def kills(search: Search) -> Findings:
    """Kills between calls and inside long writes. The page cache lives on, so nothing is undone."""
    return _findings(search, Fault.KILL, plans.kills)


@contextmanager
def recorded(subject: Subject, scratch: Path) -> Iterator[Run]:
    """Runs the subject once. Raises ``UntestableError`` unless its trace can be trusted."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="model-", dir=scratch)).resolve()
    except OSError as error:
        raise _unwritable(error) from None
    root, directory = folder / "root", folder / "root" / DIRECTORY_NAME
    try:
        directory.mkdir(parents=True)
        try:
            subject.prepare(directory)
            trace = record(
                lambda output: subject.run(directory, output),
                root,
                folder / "written",
                subject.timeout_s,
            )
        except ChildError as error:
            raise UntestableError(
                f"With no fault at all, the writer {error}.", "Make it run to its end first."
            ) from None
        with (folder / "written").open("rb") as data:
            steps = tuple(_without_path(step, root) for step in trace.steps)
            run = Run(History(replace(trace, steps=steps)), trace, data, root)
            _verify(run)
            yield run
    finally:
        remove_tree(folder)


def _unwritable(error: OSError) -> UntestableError:
    return UntestableError(
        f"The model engine could not write on the target ({error.strerror}).",
        "Make room there, or try a smaller size.",
    )


def _without_path(step: Operation, root: Path) -> Operation:
    if not isinstance(step.change, Print):
        return step
    text = step.change.text.replace(os.fsencode(root / DIRECTORY_NAME), b"{dir}")
    return replace(step, change=Print(text.replace(os.fsencode(root), b"{dir}/..")))


def _verify(run: Run) -> None:
    trace = run.history.trace
    try:
        difference = disk.difference(
            tree(run.history, ModelledState(len(trace.steps))), run.data, run.root
        )
    except OSError as error:
        unmodelled(f"what it left cannot be read ({error.strerror})")
    except ValueError as error:
        unmodelled(str(error))
    if difference:
        unmodelled(
            f"its system calls do not explain what it left ({difference}), so it may write "
            "through mmap, io_uring or a process that it did not start"
        )
    if all(isinstance(step.change, Print | Flush) for step in trace.steps[trace.start :]):
        raise UntestableError(
            "The run wrote nothing under the directory, so there was nothing to crash.",
            "Have it save into the directory that it is given.",
        )


def _findings(
    search: Search, fault: Fault, plan: Callable[[History, int], plans.StatePlan]
) -> Findings:
    began_s = time.monotonic()
    try:
        with recorded(search.subject, search.scratch) as run:
            yield from _Trial(search, fault, run, began_s).findings(plan(run.history, search.seed))
    except UntestableError as error:
        yield search.outcome(
            fault, EngineName.MODEL, Judgement(Verdict.UNTESTED, detail=str(error))
        )


class _Trial:
    def __init__(self, search: Search, fault: Fault, run: Run, began_s: float) -> None:
        self._search = search
        self._fault = fault
        self._run = run
        self._began_s = began_s
        self._id = f"{search.name}-model-{fault}"
        self._data_bytes = os.fstat(run.data.fileno()).st_size
        self._usual = (
            _SMALL_RUN_STATES if self._data_bytes < _SMALL_RUN_BYTES else _USUAL_STATES[fault]
        )
        self._as_usual = search.budget == Budget() or search.budget.by_default
        self._tried = 0
        self._saved = False
        self._unsaved: Note | None = None
        #: By a hash of the files, the claims under which they have been judged.
        self._seen: dict[bytes, list[object]] = {}

    def findings(self, plan: plans.StatePlan) -> Findings:
        history, subject = self._run.history, self._search.subject
        repeats = 0
        for place, candidate in enumerate(plan.candidates):
            if self._spent():
                break
            sated = self._as_usual and self._tried >= self._usual
            if sated and not candidate.essential:
                continue
            items, output = (
                tree(history, candidate.state),
                self._run.verbatim.output(candidate.state.cut),
            )
            claims, claim = self._seen.setdefault(fingerprint(items), []), subject.claim(output)
            if claim in claims:
                repeats += 1
                continue
            claims.append(claim)
            judgement = subject.judge(self._built(items), output)
            self._tried += 1
            self._search.progress(self._tried, self._planned(len(plan.candidates) - place - 1))
            yield self._outcome(candidate.state, judgement)
        if self._unsaved:
            yield self._unsaved
        yield Trial(
            **self._search.cell.model_dump(),
            id=self._id,
            fault=self._fault,
            engine=EngineName.MODEL,
            states_tried=self._tried,
            states_total=len(plan.candidates) - repeats + plan.unplanned,
            events=wording.events(history.trace),
        )

    def _spent(self) -> bool:
        budget = self._search.budget
        if budget == Budget():
            return self._tried >= _MOST_STATES
        if budget.states is not None and self._tried >= budget.states:
            return True
        late = budget.seconds is not None and time.monotonic() - self._began_s > budget.seconds
        return late and self._tried >= _FEWEST_STATES

    def _planned(self, left: int) -> int:
        budget = self._search.budget
        limit = self._usual if self._as_usual else budget.states or self._tried + left
        return max(self._tried, min(limit, self._tried + left))

    def _built(self, items: list[Item]) -> Path:
        try:
            return self._run.build(items)
        except OSError as error:
            raise _unwritable(error) from None

    def _outcome(self, state: ModelledState, judgement: Judgement) -> Outcome:
        history, folder, name = self._run.history, self._search.recordings, f"{self._id}.trace"
        wanted = judgement.verdict.unsafe or self._data_bytes <= _ALWAYS_KEPT_BYTES
        if folder and wanted and not (self._saved or self._unsaved):
            try:
                recording.save(history.trace, self._run.data, folder, name)
                self._saved = True
            except OSError as error:
                self._unsaved = Note(
                    message=f"The recording of trial {self._id} was not kept ({error.strerror}).",
                    remedy="To replay its states, run again with room beside the result file.",
                )
        return self._search.outcome(
            self._fault,
            EngineName.MODEL,
            judgement,
            point=wording.point(history, state, killed=self._fault is Fault.KILL),
            trial=self._id,
            position=state.cut - history.trace.start,
            replay=replay.reference(name, state) if self._saved else None,
        )
