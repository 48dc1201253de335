"""The records of one result file, sorted by kind."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from durabench.records.first_release import upgraded
from durabench.records.result_reader import read_result
from durabench.records.schema import (
    Baseline,
    Cell,
    End,
    Leak,
    Note,
    Outcome,
    Record,
    Run,
    Target,
    Timing,
    Trial,
    Wanted,
)
from durabench.records.verdicts import Fault, Verdict

_OnTarget = TypeVar("_OnTarget", Timing, Baseline, Outcome, Trial, Leak, Wanted)
#: The status of a run that ended well, but whose file has since lost a line.
RECORDS_MISSING = "records missing"
_NEVER_BEGAN = "The search stopped before the first state of its bound."


@dataclass(frozen=True, eq=False)
class ResultFile:
    """All that one run recorded."""

    path: Path
    label: str
    run: Run
    #: ``complete``, ``interrupted``, ``failed`` or ``RECORDS_MISSING``.
    status: str
    #: The targets, by the name that the other records use. ``Target.name`` stays as it was recorded.
    targets: dict[str, Target]
    wanted: list[Wanted]
    timings: list[Timing]
    baselines: list[Baseline]
    outcomes: list[Outcome]
    trials: list[Trial]
    notes: list[Note]
    leaks: list[Leak]

    @classmethod
    def read(cls, path: Path, label: str = "") -> Self:
        return cls.of(read_result(path), path, label)

    @classmethod
    def of(cls, records: Sequence[Record], path: Path = Path(), label: str = "") -> Self:
        """Sort a run's records, which begin with its ``Run``."""
        status = _status(records)
        ran_to_its_end = status in ("complete", RECORDS_MISSING)
        records = upgraded(_with_every_target(records))
        run = records[0]
        assert isinstance(run, Run)
        outcomes = [record for record in records if isinstance(record, Outcome)]
        trials = [record for record in records if isinstance(record, Trial)]
        # A save is timed only between searches, never during one.
        last = next((r for r in reversed(records) if isinstance(r, Outcome | Timing)), None)
        cut_off = [last] if isinstance(last, Outcome) and last.fault is not Fault.NONE else []
        return cls(
            path,
            label or run.label,
            run,
            status,
            {record.name: record for record in records if isinstance(record, Target)},
            run.wanted or [],
            [record for record in records if isinstance(record, Timing)],
            [record for record in records if isinstance(record, Baseline)],
            outcomes + _unfinished(outcomes, trials, cut_off, complete=ran_to_its_end),
            trials,
            [record for record in records if isinstance(record, Note)],
            [record for record in records if isinstance(record, Leak)],
        )

    @property
    def complete(self) -> bool:
        return self.status == "complete"

    @cached_property
    def failed_controls(self) -> list[Outcome]:
        return [o for o in self.outcomes if o.fault is Fault.NONE and o.verdict.unsafe]

    def with_targets(self, names: dict[str, str]) -> Self:
        """Return a copy that keeps only the targets in ``names``, each under its new name."""
        if names == {name: name for name in self.targets}:
            return self

        def moved(records: list[_OnTarget]) -> list[_OnTarget]:
            kept = (record for record in records if record.target in names)
            return [record.model_copy(update={"target": names[record.target]}) for record in kept]

        return replace(
            self,
            targets={new: self.targets[old] for old, new in names.items()},
            wanted=moved(self.wanted),
            timings=moved(self.timings),
            baselines=moved(self.baselines),
            outcomes=moved(self.outcomes),
            trials=moved(self.trials),
            leaks=moved(self.leaks),
        )


def search_key(record: Outcome | Trial) -> tuple[object, ...]:
    """Return a key that is equal for the records of one cell, fault, engine and scenario."""
    return (
        *(record.target, record.filesystem, record.strategy, record.format),
        *(record.size_bytes, record.ranks, record.fault, record.engine, record.scenario),
    )


def _status(records: Sequence[Record]) -> str:
    *before, last = records
    if not isinstance(last, End):
        return "interrupted"
    # Any line that has gone may have been the one failure.
    if last.status == "complete" and len(before) < (last.records_before or 0):
        return RECORDS_MISSING
    return last.status


def _with_every_target(records: Sequence[Record]) -> list[Record]:
    """Add a bare ``Target`` for each one that is named in the file and not described there."""
    run = records[0]
    assert isinstance(run, Run)
    described = {record.name for record in records if isinstance(record, Target)}
    named = {cell.target: "unknown" for cell in run.wanted or []}
    named |= {r.target: r.filesystem for r in records if isinstance(r, Cell | Baseline)}
    bare = [Target(name=name, filesystem=named[name]) for name in named if name not in described]
    return [run, *bare, *records[1:]]


def _unfinished(
    outcomes: list[Outcome], trials: list[Trial], cut_off: list[Outcome], complete: bool
) -> list[Outcome]:
    """Return an ``untested`` outcome for each search that was interrupted, never began or lost records.

    ``cut_off`` holds the file's last outcome, if its search may have been under way at the end.
    """
    judged = Counter(outcome.trial for outcome in outcomes)
    closed = {trial.id for trial in trials if judged[trial.id] >= trial.states_tried}
    suspects: list[Outcome | Trial] = [trial for trial in trials if trial.id not in closed]
    suspects += [outcome for outcome in outcomes if outcome.trial and outcome.trial not in closed]
    detail = "Some of this search's records are missing from the file. Run it again."
    if not complete:
        # The last search may have had more trials to come, even if it stopped between two.
        suspects += cut_off
        detail = "The run ended before this search did. Run it again to the end."
    details = {search_key(suspect): (suspect, detail) for suspect in suspects}
    # Without an outcome, a search that tried nothing would not be missed among its cell's others.
    with_outcomes = set(map(search_key, outcomes))
    for trial in trials:
        if trial.required_total and search_key(trial) not in with_outcomes:
            details.setdefault(search_key(trial), (trial, _NEVER_BEGAN))
    return [
        Outcome(
            **suspect.model_dump(include={*Cell.model_fields, "fault", "engine", "scenario"}),
            verdict=Verdict.UNTESTED,
            detail=detail,
        )
        for suspect, detail in details.values()
    ]
