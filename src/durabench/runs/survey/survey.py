"""Runs the jobs of the survey, compares their saves, and says which of them must be crashed."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from durabench.engines.budget import Budget
from durabench.engines.live.survey.engine import SurveyEngine
from durabench.engines.live.survey.leaks import leaks_in
from durabench.engines.live.survey.patterns import Features, Patterns, is_threaded
from durabench.engines.search import PlannedSearch
from durabench.records.schema import Leak, Note, Outcome
from durabench.records.verdicts import Fault, Verdict
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import SearchSettings
from durabench.runs.survey.jobs import Job, needs_long_survey, resized
from durabench.runs.survey.scenarios import SurveyedJob, scenarios_for
from durabench.runs.watcher import Watcher
from durabench.subjects.judgement import Judgement
from durabench.subjects.scenario import Scenario
from durabench.subjects.surveyed import SurveyedSubject

#: With more kinds of save than this, the first so many are crashed, and the result is at best unknown.
_MOST_KINDS = 12
#: Each write that is seen costs a round trip, so a job sees none if one save would make more than this.
_MOST_WRITES = 1000
#: A few writes of a tiny save stay a few in a large one, so their number is scaled by at most this.
_MOST_SCALING = 16
_UNSEEN = (
    "The kernel cannot pause its calls here, so the survey could not compare its saves. "
    "durabench doctor shows what the live engine needs."
)


def planned_job(
    candidate: StrategyCandidate, job: Job, seed: int, watcher: Watcher
) -> tuple[PlannedSearch, SurveyEngine]:
    """Return the search that runs a job with no budget, and the engine that will have watched it."""
    storage = candidate.storage
    engine = SurveyEngine(
        checked=job.checked,
        most_calls=job.most_calls,
        most_bytes=job.most_bytes,
        fewest_saves=candidate.saves,
        sees_writes=job.sees_writes,
        show=watcher.states,
    )
    subject = SurveyedSubject(
        candidate.strategy, job.bank, None, candidate.timeout_s, storage.hosts, script=job.script
    )
    cell = replace(candidate, bank=job.bank).cell(storage)
    search = PlannedSearch(engine, subject, Fault.NONE, storage, cell, seed=seed, scenario=job.name)
    return search, engine


class _JobFailedError(Exception):
    """A job did not pass, so the survey ends."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Survey:
    """The survey of one candidate that has passed its control run."""

    def __init__(
        self,
        candidate: StrategyCandidate,
        settings: SearchSettings,
        record: Callable[[PlannedSearch], Outcome],
        watcher: Watcher,
    ) -> None:
        """``record`` runs a search, stores what it finds, and returns its worst outcome."""
        self._candidate, self._settings = candidate, settings
        self._record, self._watcher = record, watcher
        self._ends_s = time.monotonic() + settings.budget.interrupt_s
        #: The successions that come and go with the timing of threads.
        self._chance = Features()

    def findings(
        self, control: SurveyedJob, jobs: Sequence[Job]
    ) -> Iterator[Scenario | Leak | Note]:
        """Run the jobs, up to the first that does not pass."""
        if not control.saves:
            if needs_long_survey(self._candidate.strategy):
                yield self._unknown(Judgement(Verdict.UNTESTED, detail=_UNSEEN))
            return
        passed, refused = [control], False
        writes = max(save.writes for save in control.saves)
        try:
            for job in jobs:
                expected_writes = writes * job.bank.size_bytes / control.job.bank.size_bytes
                if min(writes * _MOST_SCALING, expected_writes) > _MOST_WRITES and not job.ordinary:
                    job = replace(job, sees_writes=False)
                surveyed, ended_by_refusal = self._run(job)
                passed.append(surveyed)
                refused |= ended_by_refusal or any(save.refused for save in surveyed.saves)
                if job.finds_leaks:
                    cell = replace(self._candidate, bank=job.bank).cell(self._candidate.storage)
                    yield from leaks_in([s.usage for s in surveyed.saves if s.usage], cell)
            if refused:
                yield Note(
                    message=f"{self._candidate.strategy.name} raises when it is given a step that it "
                    "has saved already. It keeps that checkpoint.",
                    remedy="Skip a final save that falls on a periodic one, or catch its error.",
                )
            if self._settings.faults:
                yield from self._scenarios(passed)
        except _JobFailedError as failed:
            outcome = failed.outcome
            if not outcome.verdict.tested:
                detail = f"The survey was not finished. {outcome.detail}"
                yield self._unknown(Judgement(outcome.verdict, None, None, detail, outcome.reason))

    def _run(self, job: Job) -> tuple[SurveyedJob, bool]:
        """Return what the job showed, and whether a refusal ended it."""
        search, engine = planned_job(self._candidate, job, self._settings.seed, self._watcher)
        # All of the jobs share one budget. Each is a single state, so a limit on states does not apply.
        left_s = max(self._ends_s - time.monotonic(), 0)
        budget = Budget(seconds=self._settings.budget.seconds, interrupt_s=left_s)
        self._watcher.part(f"survey {job.name}")
        outcome = self._record(replace(search, budget=budget))
        if outcome.verdict is not Verdict.INTACT:
            raise _JobFailedError(outcome)
        return SurveyedJob(job, engine.saves), engine.ended_by_refusal

    def _scenarios(self, passed: list[SurveyedJob]) -> Iterator[Scenario]:
        patterns = Patterns([surveyed.saves for surveyed in passed])
        #: The saves that are crashed, each as its job and its index there.
        crashed = [
            (surveyed, index)
            for surveyed in passed
            if surveyed.job.ordinary
            for index in range(min(self._candidate.saves, len(surveyed.saves)))
        ]
        kinds = 0
        # A small bank is the quickest to crash, and a long job shows best what is chance.
        for surveyed in sorted(passed, key=lambda s: (s.job.bank.size_bytes, -len(s.saves))):
            novel = self._novel(surveyed, crashed, patterns)
            by_order_alone = [index for index, new in novel.items() if not new.outlines]
            if by_order_alone and is_threaded(surveyed.saves):
                self._learn_chance(surveyed, patterns)
                novel = self._novel(surveyed, crashed, patterns)
            if novel and surveyed.job.shrinkable:
                surveyed = self._smallest_like(surveyed, novel[0], patterns)
            numbers = [index + 1 for index in novel][: max(_MOST_KINDS - kinds, 0)]
            yield from scenarios_for(self._candidate, surveyed, numbers)
            crashed += [(surveyed, index) for index in novel]
            kinds += len(novel)
        if kinds > _MOST_KINDS:
            detail = (
                f"Its saves make {kinds} other patterns of calls than the ordinary ones, and only "
                f"{_MOST_KINDS} of those were crashed. Give its files more regular names."
            )
            yield self._unknown(Judgement(Verdict.UNTESTED, detail=detail))

    def _novel(
        self, surveyed: SurveyedJob, crashed: list[tuple[SurveyedJob, int]], patterns: Patterns
    ) -> dict[int, Features]:
        """Return the index of the job's first save of each new kind, with what is new about it."""
        threaded = is_threaded(surveyed.saves)
        known = self._chance
        for other, index in crashed:
            save = other.saves[index]
            if not surveyed.job.sees_writes:
                save = save.without_writes()
            known |= patterns.features(save, threaded, other.job.bank.size_bytes)
        novel = {}
        for index, features in enumerate(_features(surveyed, patterns, threaded)):
            save, new = surveyed.saves[index], features - known
            if index == surveyed.job.always_crashed and not save.refused:
                new = features
            # A save that makes no call leaves nothing to crash.
            if save.calls and new:
                novel[index] = new
                known |= features
        return novel

    def _learn_chance(self, first: SurveyedJob, patterns: Patterns) -> None:
        """Run a job again. A succession that the same save makes in only one of the runs is chance."""
        second, _ = self._run(replace(first.job, checked=0))
        runs = (_features(surveyed, patterns, threaded=True) for surveyed in (first, second))
        for one, other in zip(*runs, strict=False):
            self._chance |= Features(successions=one.successions ^ other.successions)

    def _smallest_like(self, large: SurveyedJob, new: Features, patterns: Patterns) -> SurveyedJob:
        """Return the job at the smallest of a few sizes at which its save has all that was new."""
        smallest, threaded = large, is_threaded(large.saves)
        size_bytes = large.job.bank.size_bytes // 2
        while size_bytes > self._candidate.bank.size_bytes:
            bank = resized(large.job.bank, size_bytes)
            smaller, _ = self._run(replace(large.job, name="in a large save", bank=bank))
            if new - _features(smaller, patterns, threaded)[0]:
                break
            smallest, size_bytes = smaller, size_bytes // 2
        return smallest

    def _unknown(self, reason: Judgement) -> Scenario:
        return unknown_scenario(self._candidate, "in the saves that differ", reason)


def _features(surveyed: SurveyedJob, patterns: Patterns, threaded: bool) -> list[Features]:
    size_bytes = surveyed.job.bank.size_bytes
    return [patterns.features(save, threaded, size_bytes) for save in surveyed.saves]


def unknown_scenario(candidate: StrategyCandidate, name: str, reason: Judgement) -> Scenario:
    """Return a scenario that cannot be searched, and so keeps every fault from passing."""
    return Scenario(name, candidate.subject_for(SurveyEngine()), skip_reason=reason)
