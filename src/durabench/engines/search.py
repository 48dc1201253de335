"""The one search loop. It takes an engine's crash states in turn, and turns each into a record."""

import re
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from durabench.engines.budget import Allowance, Budget
from durabench.engines.engine import Engine, PlannedState, Recording
from durabench.engines.recordings import StateArchive
from durabench.records.errors import UntestableError
from durabench.records.schema import Cell, Note, Outcome, Trial
from durabench.records.verdicts import Fault, Reason, Verdict
from durabench.storage.storage import Storage
from durabench.subjects.blame import NotToBlameError
from durabench.subjects.judge import Judge
from durabench.subjects.judgement import Judgement
from durabench.subjects.subject import Subject
from durabench.system.processes.children import ChildError
from durabench.system.processes.waits import OutOfTime, deadline

_MAY_HAVE_HUNG = "The budget interrupted a crash state that was slow to end, and may have hung."
_MORE_TIME = "Give a larger --budget, or leave it out."


@dataclass(frozen=True)
class PlannedSearch:
    """One subject to be put through one fault by one engine."""

    engine: Engine
    subject: Subject
    fault: Fault
    storage: Storage
    #: The columns that each of its records carries.
    cell: Cell
    budget: Budget = field(default_factory=Budget)
    seed: int = 0
    #: Why it cannot run, if that is known beforehand. It is then recorded as such, and never dropped.
    skip_reason: Judgement | None = None
    #: It checks a pass that another engine has given.
    second_opinion: bool = False
    #: What the job is doing, if that is not an ordinary save. Its records carry these words.
    scenario: str = ""


@dataclass(frozen=True)
class StatesTried:
    """A report of progress, which is shown and never stored."""

    tried: int
    planned: int
    #: How long the rest of the search should take, once a state of the present recording has shown it.
    left_s: float | None = None
    #: How long it took to make the last state, and to judge it.
    making_s: float = 0
    judging_s: float = 0


Finding = Outcome | Trial | Note | StatesTried


def search(
    planned: PlannedSearch, name: str = "1", recordings: Path | None = None
) -> Generator[Finding, None, None]:
    """Yield all that a search finds, which always includes at least one outcome.

    ``name`` begins the ids of its trials, and the names of what it keeps in ``recordings``. Close the
    generator if you stop early, because it holds processes and mounts.
    """
    ending = planned.skip_reason
    if ending is None:
        examine = _SearchLoop(planned, name, recordings).examine
        try:
            yield from planned.engine.record(
                planned.subject, planned.fault, planned.storage, planned.seed, examine
            )
            return
        except NotToBlameError as error:
            ending = replace(error.judgement, detail=_explained(error, planned.storage))
        except (UntestableError, ChildError, OSError) as error:
            ending = Judgement(Verdict.UNTESTED, detail=_explained(error, planned.storage))
    if planned.second_opinion:
        ending = replace(ending, reason=Reason.NO_SECOND_OPINION)
    yield ending.outcome(
        planned.cell, planned.fault, planned.engine.name, scenario=planned.scenario
    )


def _explained(error: Exception, storage: Storage) -> str:
    """Say why a search could not go on. None of these causes is a verdict on the subject."""
    text = str(error)
    if isinstance(error, ChildError):
        text = f"With no fault at all, the writer {error}. Make it run to its end first."
    elif isinstance(error, OSError):
        text = (
            f"The storage refused what the test itself had to do ({error.strerror}). "
            "durabench doctor shows its free space, and the calls that it refuses."
        )
    return re.sub(rf"{re.escape(str(storage.directory))}/\.durabench-\w+/work", "{scratch}", text)


class _SearchLoop:
    """What a search remembers from one state, and from one recording, to the next."""

    def __init__(self, planned: PlannedSearch, name: str, recordings: Path | None) -> None:
        self._planned, self._name = planned, name
        self._judge = Judge(planned.subject)
        self._allowance = Allowance(planned.budget)
        self._archive = StateArchive(recordings, name)
        self._out_of_time = False
        self._making_s = self._judging_s = 0.0

    def examine(self, recordings: Iterator[Recording]) -> Iterator[Finding]:
        allowance, required_follow = self._allowance, True
        with deadline(allowance.interrupt_at_s), self._until_out_of_time():
            for recording in recordings:
                yield from self._trial(recording)
                required_follow = recording.share.more_required_follow
                if allowance.failed_fast or self._out_of_time:
                    break
                # Another recording takes time, which is wasted if none of its states can be tried.
                if not (required_follow or allowance.allows_more()):
                    break
        if self._archive.failure:
            yield self._archive.failure
        # A trial shows how many of its required states were left, but a lost recording has no trial.
        if self._out_of_time and not allowance.failed and (required_follow or not allowance.tried):
            short_of = "every acknowledgement and flush" if allowance.tried else "any crash state"
            raise UntestableError(
                f"The budget of {self._planned.budget.seconds:g} s ran out before {short_of} had "
                "been tried.",
                _MORE_TIME,
            )
        if not allowance.tried:
            raise UntestableError(
                "The engine found no crash state to try.", "Try another --engine."
            )

    @contextmanager
    def _until_out_of_time(self) -> Iterator[None]:
        """End the block when the budget interrupts it. What was under way then has no verdict."""
        try:
            yield
        except OutOfTime:
            self._out_of_time = True

    def _trial(self, recording: Recording) -> Iterator[Finding]:
        planned, allowance = self._planned, self._allowance
        trial_id = "-".join(filter(None, [self._name, recording.name]))
        allowance.begin_recording(recording.share)
        self._archive.begin_recording(recording.shared_copy_bytes)
        before, tried, required_tried = allowance.tried, 0, 0
        yield self._progress(recording, before)
        trouble: Exception | None = None
        with self._until_out_of_time():
            for state in recording.states:
                if not allowance.allows(state.required):
                    break
                try:
                    outcome = self._outcome(state, trial_id)
                except (UntestableError, ChildError, OSError) as error:
                    # It ends the search, but only after the trial on which earlier outcomes rest.
                    trouble = error
                    break
                except OutOfTime:
                    # An optional state was begun because it should have ended in time. It may
                    # have hung, which would be a failure, so the search cannot pass without it.
                    if not (state.required or allowance.failed):
                        trouble = UntestableError(_MAY_HAVE_HUNG, _MORE_TIME)
                    raise
                allowance.spend(state.required, failed=outcome.verdict.unsafe)
                yield self._progress(recording, before)
                if outcome.trial:
                    tried += 1
                    required_tried += state.required
                # An optional state that the fault missed is only one more that was not tried.
                if outcome.verdict.tested or state.required:
                    yield outcome
        yield Trial(
            **planned.cell.model_dump(),
            id=trial_id,
            fault=planned.fault,
            engine=planned.engine.name,
            schedule=recording.schedule,
            states_tried=tried,
            states_total=recording.planned,
            required_tried=required_tried,
            required_total=recording.required,
            events=recording.events,
            bound=recording.bound,
            states_same=recording.same,
            scenario=planned.scenario,
        )
        if trouble:
            raise trouble

    def _progress(self, recording: Recording, tried_before: int) -> StatesTried:
        tried = self._allowance.tried
        planned = int(min(tried_before + recording.planned, self._planned.budget.states))
        if tried == tried_before:
            return StatesTried(tried, planned)
        left_s = self._allowance.left_s(recording.required, recording.planned - recording.required)
        return StatesTried(tried, planned, left_s, self._making_s, self._judging_s)

    def _outcome(self, planned_state: PlannedState, trial_id: str) -> Outcome:
        """Return the verdict on a state. It belongs to the trial only if the fault really struck."""
        began_s = time.monotonic()
        with planned_state.open() as state:
            made_s = time.monotonic()
            judgement = self._judge.verdict_on(state)
        self._making_s, self._judging_s = made_s - began_s, time.monotonic() - made_s
        fault, position = self._planned.fault, state.position
        if state.reason is Reason.FAULT_MISSED:
            trial_id, position = "", None
            if judgement.verdict.unsafe:
                fault = Fault.NONE
        return judgement.outcome(
            self._planned.cell,
            fault,
            self._planned.engine.name,
            point=state.point,
            trial=trial_id,
            position=position,
            scenario=self._planned.scenario,
            # It is kept before it is told, so that an interrupted run can replay all that it showed.
            replay=self._archive.keep(state, judgement.verdict),
        )
