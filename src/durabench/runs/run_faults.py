"""Puts candidates through the control run and the faults, and records what each search finds."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from durabench.engines.live.engine import LiveEngine
from durabench.engines.live.refusals import refusal_text
from durabench.engines.search import PlannedSearch, StatesTried, search
from durabench.records.cells import Row
from durabench.records.schema import Event, Leak, Note, Outcome, Record, Trial
from durabench.records.verdicts import Fault, Reason, Verdict, worst
from durabench.runs import estimate
from durabench.runs.candidates import Candidate, StrategyCandidate
from durabench.runs.plan import SearchSettings, TimingSettings
from durabench.runs.policy import searches_for
from durabench.runs.probes import failed_loads, recoveries, stale_steps
from durabench.runs.survey.jobs import CONTROL_STEPS, control_job, survey_jobs
from durabench.runs.survey.scenarios import SurveyedJob
from durabench.runs.survey.survey import Survey, planned_job, unknown_scenario
from durabench.runs.watcher import Watcher
from durabench.subjects.judgement import Judgement
from durabench.subjects.scenario import Scenario
from durabench.system.processes.heap import prepare_to_fork_often
from durabench.system.processes.waits import OutOfTime, deadline, on_each_tick

_PROBES = {
    "recoveries": recoveries.probe,
    "failed loads": failed_loads.probe,
    "stale steps": stale_steps.probe,
}
_FAILS_UNDISTURBED = Judgement(
    Verdict.UNTESTED,
    detail="It fails with no fault at all. Mend what the control run shows, and try again.",
)


@dataclass
class _Found:
    """What one search gave: its outcomes, the events of its last trial, and its last progress."""

    outcomes: list[Outcome] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    progress: StatesTried = field(default_factory=lambda: StatesTried(0, 0))

    @property
    def failed(self) -> bool:
        return any(outcome.verdict.unsafe for outcome in self.outcomes)


class FaultRunner:
    """Runs the searches of one result file."""

    def __init__(
        self,
        settings: SearchSettings,
        store: Callable[[Record], object],
        recordings: Path | None,
        watcher: Watcher,
    ) -> None:
        self._settings, self._store = settings, store
        self._recordings, self._watcher = recordings, watcher
        self._names = (f"s{number}" for number in itertools.count(1))
        self._failed = False
        #: The cells in which a search has found a failure.
        self._lost: set[tuple[Row, Fault]] = set()

    @property
    def stopped(self) -> bool:
        """Whether a state has failed, and the user wants nothing more tried after that."""
        return self._failed and self._settings.budget.fail_fast

    def control(self, candidate: StrategyCandidate) -> StrategyCandidate:
        """Make the control run, the survey and the probes. Return the candidate with what they showed."""
        strategy, refused = candidate.strategy, candidate.storage.refused
        job = control_job(candidate)
        planned, engine = planned_job(candidate, job, self._settings.seed, self._watcher)
        if calls := sorted(strategy.needs & refused.keys()):
            detail = refusal_text(calls[0], refused[calls[0]])
            refusal = Judgement(Verdict.UNSUPPORTED, detail=detail, reason=Reason.CALL_REFUSED)
            planned = replace(planned, skip_reason=refusal)
        prepare_to_fork_often()
        found = self._record_search(planned)
        outcome = found.outcomes[0]
        if not outcome.verdict.tested:
            skip_reason = Judgement(outcome.verdict, detail=outcome.detail, reason=outcome.reason)
            return replace(candidate, skip_reason=skip_reason)
        if outcome.verdict is Verdict.LOST or outcome.reason is Reason.WRITER_FAILED:
            return replace(candidate, skip_reason=_FAILS_UNDISTURBED)
        small = replace(candidate, bank=job.bank, steps=len(engine.saves) or CONTROL_STEPS)
        pace = estimate.measured_pace(small, found.progress, found.events, candidate)
        candidate = replace(candidate, pace=pace)
        if outcome.verdict.unsafe:
            return candidate
        survey = Survey(candidate, self._settings, self._record_job, self._watcher)
        findings = survey.findings(SurveyedJob(job, engine.saves), survey_jobs(candidate))
        scenarios = []
        for finding in itertools.chain(findings, self._probed(candidate)):
            if isinstance(finding, Scenario):
                scenarios.append(finding)
            else:
                self._store(finding)
        return replace(candidate, scenarios=tuple(scenarios))

    def _record_job(self, planned: PlannedSearch) -> Outcome:
        outcomes = self._record_search(planned, passes_with_events=False).outcomes
        verdict = worst(outcome.verdict for outcome in outcomes)
        return next(outcome for outcome in outcomes if outcome.verdict is verdict)

    def _probed(self, candidate: StrategyCandidate) -> Iterator[Scenario | Leak | Note]:
        """Yield what the probes find. Each has the budget to itself, and is unknown if that ends it."""
        budget = self._settings.budget
        for name, probe in _PROBES.items():
            if self.stopped:
                return
            self._watcher.part(f"probe of {name}")
            found: list[Scenario | Leak | Note] = []
            ends_s = time.monotonic() + budget.interrupt_s
            try:
                with on_each_tick(self._watcher.tick), deadline(ends_s):
                    for finding in probe(candidate, self._settings):
                        found.append(finding)
            except OutOfTime:
                detail = (
                    f"The budget of {budget.seconds:g} s ran out during the probe of {name}. "
                    "Give a larger --budget, or leave it out."
                )
                reason = Judgement(Verdict.UNTESTED, detail=detail)
                found.append(unknown_scenario(candidate, f"in {name}", reason))
            yield from found

    def kill_at_full_size(self, candidate: StrategyCandidate, timing: TimingSettings) -> None:
        if self._needs_kills(candidate, timing):
            one_save = replace(candidate, bank=timing.bank, steps=1)
            self._record_search(self._live(one_save, Fault.KILL, LiveEngine(timing.kills)))

    def kill_all_at_full_size(
        self, candidates: Sequence[StrategyCandidate], timing: TimingSettings
    ) -> None:
        wanted = [candidate for candidate in candidates if self._needs_kills(candidate, timing)]
        for candidate in self._watcher.each("Kills at full size", wanted):
            self.kill_at_full_size(candidate, timing)

    def _needs_kills(self, candidate: StrategyCandidate, timing: TimingSettings) -> bool:
        lost = (Row.of(candidate.cell(candidate.storage)), Fault.KILL) in self._lost
        settled = lost and self._settings.budget.one_failure
        return bool(timing.kills) and not (candidate.skip_reason or settled)

    def crash_all(
        self, candidates: Sequence[Candidate], later_s: float = 0, only: Sequence[Fault] = ()
    ) -> None:
        """Search under every fault, or ``only`` some. ``later_s`` is the estimate for all that follows."""
        settings = replace(self._settings, faults=tuple(only or self._settings.faults))
        estimates_s = [
            estimate.searches_s(c, f, settings) for f in settings.faults for c in candidates
        ]
        for fault in settings.faults:
            for crashed in self._watcher.each(
                f"Fault: {fault}", [] if self.stopped else candidates
            ):
                self.crash(crashed, fault, left_s=sum(estimates_s) + later_s)
                del estimates_s[0]

    def crash(self, candidate: Candidate, fault: Fault, left_s: float = 0) -> None:
        """``left_s`` is the estimate for these searches and for all that the run does after them."""
        prepare_to_fork_often()
        for storage in candidate.places(fault):
            if self.stopped:
                return
            searches, notes = searches_for(fault, candidate, storage, self._settings)
            for note in notes:
                self._store(note)
            for planned in searches:
                self._watcher.expect(left_s)
                self._watcher.part(_title(planned, candidate))
                left_s = max(left_s - estimate.search_s(planned, candidate), 0)
                if self._record_search(planned, later_s=left_s).failed:
                    break

    def _live(
        self, candidate: StrategyCandidate, fault: Fault, engine: LiveEngine
    ) -> PlannedSearch:
        subject, storage = candidate.subject_for(engine), candidate.storage
        cell = candidate.cell(storage)
        return PlannedSearch(engine, subject, fault, storage, cell, seed=self._settings.seed)

    def _record_search(
        self, planned: PlannedSearch, later_s: float | None = None, passes_with_events: bool = True
    ) -> _Found:
        """Store all that the search finds. ``later_s`` is the estimate for all that follows it.

        The events of a long job are many, and explain nothing if it has passed.
        """
        found, findings = _Found(), search(planned, next(self._names), self._recordings)
        with on_each_tick(self._watcher.tick), closing(findings):
            for finding in findings:
                if isinstance(finding, StatesTried):
                    found.progress = finding
                    self._show(finding, later_s)
                    continue
                if isinstance(finding, Trial) and not (passes_with_events or found.failed):
                    finding = finding.model_copy(update={"events": []})
                self._store(finding)
                if isinstance(finding, Outcome):
                    found.outcomes.append(finding)
                    if finding.verdict.unsafe:
                        self._failed = True
                        self._lost.add((Row.of(finding), finding.fault))
                elif isinstance(finding, Trial):
                    found.events = finding.events
        return found

    def _show(self, progress: StatesTried, later_s: float | None) -> None:
        if progress.left_s is not None and later_s is not None:
            self._watcher.expect(progress.left_s + later_s)
        # A count says nothing where there is only one state, as in a control run.
        if progress.planned > 1:
            self._watcher.states(progress.tried, progress.planned)


def _title(planned: PlannedSearch, candidate: Candidate) -> str:
    words = [f"{planned.engine.name} engine"]
    if planned.storage != candidate.storage:
        words.append(f"on {planned.storage.target.name}")
    if planned.scenario:
        words.append(planned.scenario)
    return " ".join(words)
