"""Puts candidates through the control run and the faults, and records what each search finds."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from durabench.banks.shapes import bank_spec
from durabench.banks.spec import BankSpec
from durabench.engines.live.control import refusal_text
from durabench.engines.live.engine import LiveEngine
from durabench.engines.search import PlannedSearch, StatesTried, search
from durabench.records.schema import Event, Outcome, Record, Trial
from durabench.records.sizes import MIB
from durabench.records.verdicts import Fault, Reason, Verdict
from durabench.runs.candidates import Candidate, StrategyCandidate
from durabench.runs.plan import SearchSettings, TimingSettings
from durabench.runs.policy import searches_for
from durabench.runs.watcher import Watcher
from durabench.subjects.judgement import Judgement
from durabench.system.processes.heap import prepare_to_fork_often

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
        (outcome, *_), events = self._record_search(planned)
        if not outcome.verdict.tested:
            skip_reason = Judgement(outcome.verdict, detail=outcome.detail, reason=outcome.reason)
            return replace(candidate, skip_reason=skip_reason)
        if outcome.verdict is Verdict.LOST or outcome.reason is Reason.WRITER_FAILED:
            return replace(candidate, skip_reason=_FAILS_UNDISTURBED)
        return replace(candidate, steps=max(strategy.keeps + 1, _last_novel_step(events)))

    def kill_at_full_size(self, candidate: StrategyCandidate, timing: TimingSettings) -> None:
        if timing.kills and not candidate.skip_reason:
            one_save = replace(candidate, bank=timing.bank, steps=1)
            self._record_search(self._live(one_save, Fault.KILL, LiveEngine(timing.kills)))

    def crash(self, candidate: Candidate, fault: Fault) -> None:
        prepare_to_fork_often()
        for storage in candidate.places(fault):
            if self.stopped:
                return
            searches, notes = searches_for(fault, candidate, storage, self._settings)
            for note in notes:
                self._store(note)
            for planned in searches:
                outcomes, _ = self._record_search(planned)
                if any(outcome.verdict.unsafe for outcome in outcomes):
                    break

    def _live(
        self, candidate: StrategyCandidate, fault: Fault, engine: LiveEngine
    ) -> PlannedSearch:
        subject, storage = candidate.subject_for(engine), candidate.storage
        cell = candidate.cell(storage)
        return PlannedSearch(engine, subject, fault, storage, cell, seed=self._settings.seed)

    def _record_search(self, planned: PlannedSearch) -> tuple[list[Outcome], list[Event]]:
        """Store all that the search finds. Return its outcomes, and the events of its last trial."""
        outcomes, events = [], []
        with closing(search(planned, next(self._names), self._recordings)) as findings:
            for finding in findings:
                if isinstance(finding, StatesTried):
                    self._watcher.states(finding.tried, finding.planned)
                    continue
                self._store(finding)
                if isinstance(finding, Outcome):
                    outcomes.append(finding)
                    self._failed |= finding.verdict.unsafe
                elif isinstance(finding, Trial):
                    events = finding.events
        return outcomes, events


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
