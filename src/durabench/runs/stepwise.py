"""Carries out a plan one call at a time, so that pytest-benchmark can hold the clock."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from durabench.records.cells import Row
from durabench.records.result_writer import ResultWriter, recordings_of
from durabench.records.results import ResultFile
from durabench.records.safety import assess
from durabench.records.schema import End, Outcome, Record, Timing
from durabench.records.verdicts import Fault, Verdict, worst
from durabench.runs import run_timings
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import Plan
from durabench.runs.progress_log import ProgressLog
from durabench.runs.run_faults import FaultRunner
from durabench.system.processes.teams import Team


class StepwiseRun:
    """A plan whose candidates are begun, timed and crashed one after another by the caller."""

    def __init__(self, plan: Plan, writer: ResultWriter) -> None:
        assert plan.timing
        self._plan, self._timing, self._writer = plan, plan.timing, writer
        self._faults = FaultRunner(
            plan.searches, self._store, recordings_of(writer.path), ProgressLog()
        )
        #: The first strategy on each storage, whose rounds also time the baselines.
        self._first_on = {c.storage: c.strategy for c in reversed(plan.strategy_candidates)}
        self._records: list[Record] = []
        self._round = 0
        self.rounds = plan.timing.rounds
        self.candidate: StrategyCandidate
        self._sample: run_timings.Sample
        for record in plan.opening_records():
            writer.append(record)

    @property
    def timings(self) -> list[Timing]:
        return [record for record in self._records if isinstance(record, Timing)]

    @property
    def _outcomes(self) -> list[Outcome]:
        return [record for record in self._records if isinstance(record, Outcome)]

    def begin(self, candidate: StrategyCandidate) -> None:
        """Turn to the next candidate, and make its control run."""
        self._records = [self._writer.run, *self._plan.opening_records()]
        self._round = 0
        self.candidate = self._faults.control(candidate)

    def prime(self, cleanup: ExitStack) -> None:
        """Get ready for a timed save. ``cleanup`` holds its directory and its process."""
        storage = self.candidate.storage
        self._round += 1
        if self._first_on[storage] is self.candidate.strategy:
            for io_mode in run_timings.baseline_modes(storage):
                baseline = run_timings.time_baseline(
                    self._timing, Team(), storage, io_mode, self._round
                )
                self._store(*baseline)
        self._sample = cleanup.enter_context(self._stored_sample())
        self._sample.prime()

    def save(self) -> None:
        self._sample.save()

    def verify(self, cleanup: ExitStack) -> None:
        self._sample.finish(self._round)
        cleanup.close()

    def crash(self) -> None:
        self._faults.kill_at_full_size(self.candidate, self._timing)
        for fault in self._plan.searches.faults:
            self._faults.crash(self.candidate, fault)

    def failure(self) -> str:
        """Say why the present candidate's times cannot be used, or return nothing if they can.

        A loss under a fault is no such reason, since it is what the benchmark sets out to find.
        """
        for outcome in self._outcomes:
            if outcome.fault is Fault.NONE and outcome.verdict is not Verdict.INTACT:
                return f"With no fault at all, the verdict is {outcome.verdict}: {outcome.detail}"
        if len(self.timings) < self.rounds:
            return f"Only {len(self.timings)} of its {self.rounds} rounds were timed."
        return ""

    def extra_info(self) -> dict[str, object]:
        """Return the present candidate's median times, worst verdicts and safety, and its records.

        Only the safety allows for what was not tested: the worst verdict of a thin search may be intact.
        """
        outcomes = self._outcomes
        cell = self.candidate.cell(self.candidate.storage)
        medians = {
            name: statistics.median(getattr(timing, name) for timing in self.timings)
            for name in ("stall_s", "ack_s", "durable_s", "restore_s")
            if self.timings
        }
        faults: dict[Fault, None] = dict.fromkeys(outcome.fault for outcome in outcomes)
        finished = ResultFile.of([*self._records, End(status="complete", elapsed_s=0)])
        return {
            **cell.model_dump(),
            "size_bytes": self._timing.bank.size_bytes,
            **medians,
            "recovery": {
                fault.value: worst(o.verdict for o in outcomes if o.fault is fault).value
                for fault in faults
            },
            "safety": assess([finished]).level_of(Row.of(cell)).value,
            "durabench": [record.model_dump(mode="json") for record in self._records],
        }

    @contextmanager
    def _stored_sample(self) -> Iterator[run_timings.Sample]:
        with run_timings.sample(self._timing, Team(), self.candidate) as current:
            yield current
        self._store(*current.records)

    def _store(self, *records: Record) -> None:
        self._records += map(self._writer.append, records)
