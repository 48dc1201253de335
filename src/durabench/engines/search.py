"""The one search loop. It takes an engine's crash states in turn, and turns each into a record."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from durabench.engines.budget import Allowance, Budget
from durabench.engines.dispatch import Dispatcher
from durabench.engines.engine import Engine, Recording
from durabench.engines.judged import JudgedState
from durabench.engines.lanes import lanes_that_fit
from durabench.engines.recordings import StateArchive
from durabench.engines.shrinking import shrink
from durabench.records.errors import UntestableError
from durabench.records.schema import Cell, Note, Outcome, Trial
from durabench.records.verdicts import Fault, Reason, Verdict
from durabench.storage.storage import Storage
from durabench.subjects.blame import NotToBlameError
from durabench.subjects.judge import Judge
from durabench.subjects.judgement import Judgement
from durabench.subjects.subject import Subject
from durabench.system.processes.children import ChildError
from durabench.system.processes.short_lives import short_lived_children
from durabench.system.processes.waits import OutOfTime, deadline

_MAY_HAVE_HUNG = "The budget interrupted a crash state that was slow to end, and may have hung."
_MORE_TIME = "Give a larger --budget, or leave it out."
_COLLIDES = Note(
    message="Two copies of the code under test disturb each other, even in separate directories, "
    "so its crash states were tried one at a time.",
    remedy="Look for a lock, a port or a fixed path outside its directory.",
)
#: A lane counts as hung after a time limit of the subject's, and this long for a mount or a copy.
_LANE_SILENCE_S = 120.0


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
        try:
            examine = _SearchLoop(planned, name, recordings).examine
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


def _failed_once(failure: JudgedState) -> UntestableError:
    judgement = failure.judgement
    return UntestableError(
        f"A crash state was {judgement.verdict} once, while others were being tried, and passed when "
        f"it was tried again ({failure.state.point}: {judgement.detail}).",
        "Look for a race in the code under test. If it uses a lock, a port or a fixed path outside "
        "its directory, run durabench on one core, with taskset.",
    )


@dataclass
class _Tally:
    """The counts of one trial."""

    id: str
    #: How many states the search had tried before it.
    before: int
    tried: int = 0
    required_tried: int = 0
    #: The states that were tried besides those of the plan.
    extra: int = 0


class _SearchLoop:
    """What a search remembers from one state, and from one recording, to the next."""

    def __init__(self, planned: PlannedSearch, name: str, recordings: Path | None) -> None:
        self._planned, self._name = planned, name
        self._judge = Judge(planned.subject)
        self._allowance = Allowance(planned.budget)
        self._archive = StateArchive(recordings, name)
        lanes = lanes_that_fit(planned.subject, planned.storage)
        silence_s = planned.subject.timeout_s + _LANE_SILENCE_S
        self._dispatcher = Dispatcher(self._judge, self._allowance, lanes, silence_s)
        self._shrunk: set[Verdict] = set()
        self._out_of_time = False
        self._making_s = self._judging_s = 0.0

    def examine(self, recordings: Iterator[Recording]) -> Iterator[Finding]:
        allowance, required_follow = self._allowance, True
        with short_lived_children(), deadline(allowance.interrupt_at_s), self._until_out_of_time():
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
        if self._dispatcher.collides:
            yield _COLLIDES
        if self._dispatcher.unexplained and not allowance.failed:
            raise _failed_once(self._dispatcher.unexplained)
        # A trial shows how many of its required states were left, but a lost recording has no trial.
        if self._out_of_time and not allowance.failed and (required_follow or not allowance.tried):
            short_of = "the search's whole bound" if allowance.tried else "any crash state"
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
        tally = _Tally("-".join(filter(None, [self._name, recording.name])), allowance.tried)
        allowance.begin_recording(recording.share)
        self._archive.begin_recording(recording.shared_copy_bytes)
        yield self._progress(recording, tally)
        trouble: Exception | None = None
        try:
            with self._until_out_of_time(), closing(self._dispatcher.turns(recording)) as turns:
                for judged in turns:
                    if judged:
                        yield from self._findings(judged, recording, tally)
                    else:
                        yield self._progress(recording, tally)
        except (UntestableError, ChildError, OSError) as error:
            # It ends the search, but only after the trial on which earlier outcomes rest.
            trouble = error
        # An optional state was begun because it should have ended in time. It may have hung, which
        # would be a failure, so the search cannot pass without it.
        interrupted = self._out_of_time and self._dispatcher.under_way
        if interrupted and tally.required_tried >= recording.required and not allowance.failed:
            trouble = UntestableError(_MAY_HAVE_HUNG, _MORE_TIME)
        yield Trial(
            **planned.cell.model_dump(),
            id=tally.id,
            fault=planned.fault,
            engine=planned.engine.name,
            schedule=recording.schedule,
            states_tried=tally.tried,
            states_total=recording.planned + tally.extra,
            required_tried=tally.required_tried,
            required_total=recording.required,
            events=recording.events,
            bound=recording.bound,
            states_same=recording.same,
            scenario=planned.scenario,
            ends_at_failure=planned.budget.ends_at_failure,
        )
        if trouble:
            raise trouble

    def _findings(
        self, judged: JudgedState, recording: Recording, tally: _Tally
    ) -> Iterator[Finding]:
        verdict, required = judged.judgement.verdict, judged.planned.required
        self._making_s, self._judging_s = judged.making_s, judged.judging_s
        outcome = self._outcome(judged, tally)
        self._allowance.spend(required, failed=verdict.unsafe)
        yield self._progress(recording, tally)
        if verdict.unsafe and outcome.trial and verdict not in self._shrunk:
            self._shrunk.add(verdict)
            yield from self._with_smallest(judged, outcome, recording, tally)
        # An optional state that the fault missed is only one more that was not tried.
        elif verdict.tested or required:
            yield outcome

    def _with_smallest(
        self, failure: JudgedState, outcome: Outcome, recording: Recording, tally: _Tally
    ) -> Iterator[Finding]:
        """Yield a failure's outcome, and then that of the smallest state which fails in its way."""
        smallest = failure
        with self._until_out_of_time():
            for so_far in shrink(failure, self._judge, self._allowance.allows_shrinking):
                # The failure is held back only for as long as it may be the smallest itself.
                if smallest is failure and so_far is not failure:
                    yield outcome
                smallest = so_far
                yield self._progress(recording, tally)
        self._allowance.spend_on_shrinking(states=int(smallest is not failure))
        if smallest is not failure:
            outcome = self._outcome(replace(smallest, extra=True), tally, smallest=True)
        yield outcome.model_copy(update={"smallest": True})
        if self._out_of_time:
            raise OutOfTime

    def _progress(self, recording: Recording, tally: _Tally) -> StatesTried:
        tried = self._allowance.tried
        planned = tally.before + recording.planned + tally.extra
        planned = int(min(planned, self._planned.budget.states))
        if tried == tally.before:
            return StatesTried(tried, planned)
        left_s = self._allowance.left_s(recording.required, recording.planned - recording.required)
        return StatesTried(tried, planned, left_s, self._making_s, self._judging_s)

    def _outcome(self, judged: JudgedState, tally: _Tally, smallest: bool = False) -> Outcome:
        """Return a state's record. It counts in the trial only if the fault really struck."""
        state, judgement = judged.state, judged.judgement
        fault, trial_id, position = self._planned.fault, tally.id, state.position
        if state.reason is Reason.FAULT_MISSED:
            trial_id, position = "", None
            if judgement.verdict.unsafe:
                fault = Fault.NONE
        else:
            tally.tried += 1
            tally.extra += judged.extra
            tally.required_tried += judged.planned.required and not judged.extra
        return judgement.outcome(
            self._planned.cell,
            fault,
            self._planned.engine.name,
            point=state.point,
            trial=trial_id,
            position=position,
            scenario=self._planned.scenario,
            # It is kept before it is told, so that an interrupted run can replay all that it showed.
            replay=self._archive.keep(state, judgement.verdict, smallest),
        )
