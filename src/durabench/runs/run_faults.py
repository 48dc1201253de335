"""Puts candidates through the control run and the faults, and records what each search finds."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from durabench.banks.shapes import bank_spec
from durabench.banks.spec import BankSpec
from durabench.engines.live.control import refusal_text
from durabench.engines.live.engine import LiveEngine
from durabench.engines.search import PlannedSearch, StatesTried, search
from durabench.records.schema import Event, Outcome, Record, Trial
from durabench.records.sizes import MIB
from durabench.records.verdicts import Fault, Reason, Verdict
from durabench.runs import estimate
from durabench.runs.candidates import Candidate, StrategyCandidate
from durabench.runs.plan import SearchSettings, TimingSettings
from durabench.runs.policy import searches_for
from durabench.runs.probes import failed_loads, recoveries, stale_steps
from durabench.runs.watcher import Watcher
from durabench.subjects.judgement import Judgement
from durabench.subjects.scenario import Scenario
from durabench.system.processes.heap import prepare_to_fork_often
from durabench.system.processes.waits import on_each_tick

#: The control run goes past step 10, where names stop sorting as their numbers do.
CONTROL_STEPS = 12
_CONTROL_BYTES = 4 * MIB
_FAILS_UNDISTURBED = Judgement(
    Verdict.UNTESTED,
    detail="It fails with no fault at all. Mend what the control run shows, and try again.",
)


def control_bank(bank: BankSpec) -> BankSpec:
    """Return a bank that is small enough for many saves in a row."""
    if bank.size_bytes <= _CONTROL_BYTES:
        return bank
    return bank_spec(bank.shape, _CONTROL_BYTES, bank.seed)


@dataclass
class _Found:
    """What one search gave: its outcomes, the events of its last trial, and its last progress."""

    outcomes: list[Outcome] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    progress: StatesTried = field(default_factory=lambda: StatesTried(0, 0))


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

    @property
    def stopped(self) -> bool:
        """Whether a state has failed, and the user wants nothing more tried after that."""
        return self._failed and self._settings.budget.fail_fast

    def control(self, candidate: StrategyCandidate) -> StrategyCandidate:
        """Make the control run, and return the candidate with what that showed."""
        strategy, refused = candidate.strategy, candidate.storage.refused
        small = replace(candidate, bank=control_bank(candidate.bank), steps=CONTROL_STEPS)
        planned = self._live(small, Fault.NONE, LiveEngine())
        if calls := sorted(strategy.needs & refused.keys()):
            detail = refusal_text(calls[0], refused[calls[0]])
            refusal = Judgement(Verdict.UNSUPPORTED, detail=detail, reason=Reason.CALL_REFUSED)
            planned = replace(planned, skip_reason=refusal)
        found = self._record_search(planned)
        outcome = found.outcomes[0]
        if not outcome.verdict.tested:
            skip_reason = Judgement(outcome.verdict, detail=outcome.detail, reason=outcome.reason)
            return replace(candidate, skip_reason=skip_reason)
        if outcome.verdict is Verdict.LOST or outcome.reason is Reason.WRITER_FAILED:
            return replace(candidate, skip_reason=_FAILS_UNDISTURBED)
        trial = replace(candidate, steps=max(strategy.keeps + 1, _last_novel_step(found.events)))
        pace = estimate.measured_pace(small, found.progress, found.events, trial)
        scenarios = []
        for probe in (recoveries.probe, failed_loads.probe, stale_steps.probe):
            for finding in probe(trial, self._settings):
                if isinstance(finding, Scenario):
                    scenarios.append(finding)
                else:
                    self._store(finding)
        return replace(trial, pace=pace, scenarios=tuple(scenarios))

    def kill_at_full_size(self, candidate: StrategyCandidate, timing: TimingSettings) -> None:
        if timing.kills and not candidate.skip_reason:
            one_save = replace(candidate, bank=timing.bank, steps=1)
            self._record_search(self._live(one_save, Fault.KILL, LiveEngine(timing.kills)))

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
                found = self._record_search(planned, later_s=left_s)
                if any(outcome.verdict.unsafe for outcome in found.outcomes):
                    break

    def _live(
        self, candidate: StrategyCandidate, fault: Fault, engine: LiveEngine
    ) -> PlannedSearch:
        subject, storage = candidate.subject_for(engine), candidate.storage
        cell = candidate.cell(storage)
        return PlannedSearch(engine, subject, fault, storage, cell, seed=self._settings.seed)

    def _record_search(self, planned: PlannedSearch, later_s: float | None = None) -> _Found:
        """Store all that the search finds. ``later_s`` is the estimate for all that follows it."""
        found, findings = _Found(), search(planned, next(self._names), self._recordings)
        with on_each_tick(self._watcher.tick), closing(findings):
            for finding in findings:
                if isinstance(finding, StatesTried):
                    found.progress = finding
                    self._show(finding, later_s)
                    continue
                self._store(finding)
                if isinstance(finding, Outcome):
                    found.outcomes.append(finding)
                    self._failed |= finding.verdict.unsafe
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


def _last_novel_step(events: Sequence[Event]) -> int:
    """Return the last step whose calls were unlike any before, as when it deletes several checkpoints.

    Saves are compared by how many calls of each kind they make. Writes are left out, since their number
    varies by chance.
    """
    saves: list[Counter[str]] = []
    for event in events:
        if event.kind == "begin":
            saves.append(Counter())
        elif saves and event.action and event.action != "write":
            saves[-1][event.action] += 1
    return max((saves.index(calls) + 1 for calls in saves), default=0)
