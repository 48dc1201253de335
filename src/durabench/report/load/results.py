"""Loads result files and merges them, keeping different storage apart under different names."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.records.names import hint, quoted
from durabench.records.results import ResultFile
from durabench.records.safety import Safety, assess
from durabench.records.schema import Target
from durabench.report.wording import counted


@dataclass(frozen=True, eq=False)
class Results:
    """Result files in which one name means one storage, whichever file it is in."""

    sources: list[ResultFile]

    @cached_property
    def targets(self) -> dict[str, Target]:
        return {name: target for source in self.sources for name, target in source.targets.items()}

    @cached_property
    def safety(self) -> Safety:
        return assess(self.sources)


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
    sources: dict[str, ResultFile] = {}
    for path, label in zip(files, labels or [""] * len(files), strict=True):
        if os.path.realpath(path) not in sources:
            sources[os.path.realpath(path)] = ResultFile.read(path, label.strip())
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
    return Results([source.with_targets({name: name})])


@dataclass
class _Storage:
    """Targets from several files that are taken for one."""

    name: str
    identity: tuple[object, ...]
    members: list[tuple[ResultFile, str]] = field(default_factory=list)

    def admits(self, source: ResultFile, target: str) -> bool:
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


def _is_copy(first: ResultFile, second: ResultFile) -> bool:
    return first.run == second.run and first.timings[:1] == second.timings[:1]


def _shape(source: ResultFile) -> str:
    return source.run.bank.shape if source.run.bank else ""


def _timed_cells(source: ResultFile, target: str) -> set[tuple[object, ...]]:
    return {
        (t.strategy, t.format, t.size_bytes, t.ranks, t.sustained_at_s is None)
        for t in source.timings
        if t.target == target
    }


def _identity(source: ResultFile, target: Target) -> tuple[object, ...]:
    machine = source.run.machine
    # An image gets whichever loop device is free.
    device = "" if target.image else target.device
    return (
        *(source.label, target.name, target.filesystem, target.mount_options, device),
        *(target.volatile, target.image, target.asked, machine.kernel, machine.cpu, machine.cores),
    )


def _storages(sources: list[ResultFile]) -> list[_Storage]:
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


def _named(sources: list[ResultFile]) -> list[ResultFile]:
    storages = _storages(sources)
    uses = Counter(storage.name for storage in storages)
    names: dict[ResultFile, dict[str, str]] = {source: {} for source in sources}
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
    return [source.with_targets(names[source]) for source in sources]
