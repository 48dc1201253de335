"""Loads result files and merges them, keeping different storage apart under different names."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from durabench.records.errors import BadInputError
from durabench.records.names import hint, quoted
from durabench.records.result_reader import read_result
from durabench.records.schema import Baseline, Cell, End, Note, Outcome, Run, Target, Timing, Trial
from durabench.records.verdicts import Fault, Verdict
from durabench.report.wording import counted

_Placed = TypeVar("_Placed", Timing, Baseline, Outcome, Trial)
_IN_MEMORY = ("tmpfs", "ramfs")


@dataclass(frozen=True, eq=False)
class Source:
    """One result file."""

    path: Path
    label: str
    run: Run
    #: ``complete``, ``interrupted`` or ``failed``.
    status: str
    #: By the name that the report shows. ``Target.name`` stays as it was recorded.
    targets: dict[str, Target]
    timings: list[Timing]
    baselines: list[Baseline]
    outcomes: list[Outcome]
    trials: list[Trial]
    notes: list[Note]

    @property
    def complete(self) -> bool:
        return self.status == "complete"

    @cached_property
    def failed_controls(self) -> list[Outcome]:
        return [o for o in self.outcomes if o.fault is Fault.NONE and o.verdict.unsafe]


@dataclass(frozen=True, eq=False)
class Results:
    sources: list[Source]

    @cached_property
    def targets(self) -> dict[str, Target]:
        return {name: target for source in self.sources for name, target in source.targets.items()}


def load_results(
    paths: Iterable[str | os.PathLike[str]], labels: Sequence[str] | None = None
) -> Results:
    """Reads the files. ``labels``, one for each, name the storage in place of the recorded names."""
    files = [Path(path) for path in paths]
    if not files:
        raise BadInputError("No result file was named. Make one with `durabench run`.")
    if labels and len(labels) != len(files):
        raise BadInputError(
            f"Got {counted(len(labels), 'label')} for {counted(len(files), 'file')}. "
            "Give one --label for each file, in the same order, or none."
        )
    # A file named twice would count each round twice, and so fake confidence.
    sources: dict[str, Source] = {}
    for path, label in zip(files, labels or [""] * len(files), strict=True):
        if os.path.realpath(path) not in sources:
            sources[os.path.realpath(path)] = _source(path, label.strip())
    return Results(_named(list(sources.values())))


def with_one_target(results: Results, recorded_name: str) -> Results:
    """One file's results, narrowed to the target that its run called by this name."""
    (source,) = results.sources
    shown = {target.name: name for name, target in source.targets.items()}
    name = shown.get(recorded_name)
    if name is None:
        raise BadInputError(
            f"{source.path} has no target {quoted(recorded_name)}. {hint(recorded_name, shown)}"
        )

    def kept(records: list[_Placed]) -> list[_Placed]:
        return [record for record in records if record.target == name]

    narrowed = replace(
        source,
        targets={name: source.targets[name]},
        timings=kept(source.timings),
        baselines=kept(source.baselines),
        outcomes=kept(source.outcomes),
        trials=kept(source.trials),
    )
    return Results([narrowed])


def _source(path: Path, label: str) -> Source:
    records = read_result(path)
    run, last = records[0], records[-1]
    assert isinstance(run, Run)
    targets = {record.name: record for record in records if isinstance(record, Target)}
    for record in records:
        if isinstance(record, Cell | Baseline) and record.target not in targets:
            targets[record.target] = Target(name=record.target, filesystem=record.filesystem)
    source = Source(
        path,
        label or run.label,
        run,
        last.status if isinstance(last, End) else "interrupted",
        {
            name: target.model_copy(update={"volatile": True})
            if target.filesystem in _IN_MEMORY
            else target
            for name, target in targets.items()
        },
        [record for record in records if isinstance(record, Timing)],
        [record for record in records if isinstance(record, Baseline)],
        [record for record in records if isinstance(record, Outcome)],
        [record for record in records if isinstance(record, Trial)],
        [record for record in records if isinstance(record, Note)],
    )
    return replace(source, outcomes=source.outcomes + _unfinished(source))


def search_key(record: Outcome | Trial) -> tuple[object, ...]:
    """Equal for the records of one search: a cell under one fault, by one engine."""
    return (
        *(record.target, record.filesystem, record.strategy, record.format),
        *(record.size_bytes, record.ranks, record.fault, record.engine),
    )


def _unfinished(source: Source) -> list[Outcome]:
    """An ``untested`` outcome for each search that was cut short, or has lost some of its records."""
    judged = Counter(outcome.trial for outcome in source.outcomes)
    closed = {trial.id for trial in source.trials if judged[trial.id] >= trial.states_tried}
    suspects: list[Outcome | Trial] = [trial for trial in source.trials if trial.id not in closed]
    suspects += [o for o in source.outcomes if o.trial and o.trial not in closed]
    detail = "Some of this search's records are missing from the file. Run it again."
    if not source.complete:
        # Even between two trials, the last search may have had more of them to come.
        suspects += [o for o in source.outcomes[-1:] if o.fault is not Fault.NONE]
        detail = "The run ended before this search did. Run it again to the end."
    return [
        Outcome(
            **outcome.model_dump(include={*Cell.model_fields, "fault", "engine"}),
            verdict=Verdict.UNTESTED,
            detail=detail,
        )
        for outcome in {search_key(outcome): outcome for outcome in suspects}.values()
    ]


@dataclass
class _Storage:
    """Targets from several files that are taken for one."""

    name: str
    identity: tuple[object, ...]
    members: list[tuple[Source, str]] = field(default_factory=list)

    def admits(self, source: Source, target: str) -> bool:
        """Timings merge if they add sizes, ranks or strategies. Repeats need a shared label.

        Two machines of one make record the same facts, so a repeat may well be another disk. Nor
        does one release of a library vouch for another, or a copy of a file add any rounds.
        """
        cells = _timed_cells(source, target)
        for member, name in self.members:
            theirs = _timed_cells(member, name)
            if cells and theirs and _shape(source) != _shape(member):
                return False
            if cells & theirs and (not source.label or _is_copy(source, member)):
                return False
            versions = member.run.machine.libraries
            if any(versions.get(k, v) != v for k, v in source.run.machine.libraries.items()):
                return False
        return True


def _is_copy(first: Source, second: Source) -> bool:
    return first.run == second.run and first.timings[:1] == second.timings[:1]


def _shape(source: Source) -> str:
    return source.run.bank.shape if source.run.bank else ""


def _timed_cells(source: Source, target: str) -> set[tuple[object, ...]]:
    return {
        (t.strategy, t.format, t.size_bytes, t.ranks, t.sustained_at_s is None)
        for t in source.timings
        if t.target == target
    }


def _identity(source: Source, target: Target) -> tuple[object, ...]:
    machine = source.run.machine
    # An image gets whichever loop device is free.
    device = "" if target.image else target.device
    return (
        *(source.label, target.name, target.filesystem, target.mount_options, device),
        *(target.volatile, target.image, machine.kernel, machine.cpu, machine.cores),
    )


def _storages(sources: list[Source]) -> list[_Storage]:
    storages: list[_Storage] = []
    for source in sources:
        alone = sum(not target.image for target in source.targets.values()) == 1
        for name, target in source.targets.items():
            identity = _identity(source, target)
            same = (s for s in storages if s.identity == identity and s.admits(source, name))
            storage = next(same, None)
            if storage is None:
                parts = [source.label, "" if source.label and alone and not target.image else name]
                storage = _Storage(": ".join(filter(None, parts)), identity)
                storages.append(storage)
            storage.members.append((source, name))
    return storages


def _named(sources: list[Source]) -> list[Source]:
    storages = _storages(sources)
    uses = Counter(storage.name for storage in storages)
    names: dict[Source, dict[str, str]] = {source: {} for source in sources}
    taken: set[str] = set()
    for number, storage in enumerate(storages, start=1):
        name = storage.name
        if uses[name] > 1:
            name = f"{name} ({storage.members[0][0].path.stem})"
        while name in taken:
            name = f"{name} #{number}"
        taken.add(name)
        for source, recorded in storage.members:
            names[source][recorded] = name
    return [_renamed(source, names[source]) for source in sources]


def _renamed(source: Source, names: dict[str, str]) -> Source:
    if all(old == new for old, new in names.items()):
        return source

    def moved(records: list[_Placed]) -> list[_Placed]:
        return [record.model_copy(update={"target": names[record.target]}) for record in records]

    return replace(
        source,
        targets={names[name]: target for name, target in source.targets.items()},
        timings=moved(source.timings),
        baselines=moved(source.baselines),
        outcomes=moved(source.outcomes),
        trials=moved(source.trials),
    )
