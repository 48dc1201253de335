"""Decides which targets of several result files are one storage, and names them accordingly.

Two files may call different disks by one name, and one disk may be measured in two files. Targets that
are one storage get one name here, so that their records are pooled. All others get different names.
"""

from collections import Counter
from dataclasses import dataclass, field

from durabench.records.results import ResultFile
from durabench.records.schema import MountFacts, Target

_TELLING_FACTS = {
    "access",
    "summary",
    "survives_client_loss",
    "survives_power_cut",
    "survives_with_second_flush",
    "on_link_loss",
}


def with_merged_targets(files: list[ResultFile]) -> list[ResultFile]:
    """Return the files with their targets renamed, so that one name means one storage."""
    merged_targets = _merge(files)
    uses = Counter(merged.name for merged in merged_targets)
    new_names: dict[ResultFile, dict[str, str]] = {file: {} for file in files}
    taken: set[str] = set()
    for number, merged in enumerate(merged_targets, start=1):
        name = merged.name
        if uses[name] > 1:
            first_file, _ = merged.members[0]
            name = f"{name} ({first_file.path.stem})"
        while name in taken:
            name = f"{name} #{number}"
        taken.add(name)
        for file, recorded_name in merged.members:
            new_names[file][recorded_name] = name
    return [file.with_targets(new_names[file]) for file in files]


@dataclass
class _MergedTarget:
    """Targets from one or more files that are taken to be the same storage."""

    #: The name to show, unless another storage would have it too.
    name: str
    identity: tuple[object, ...]
    #: Each file that measured this storage, with the name that the file gave it.
    members: list[tuple[ResultFile, str]] = field(default_factory=list)


def _merge(files: list[ResultFile]) -> list[_MergedTarget]:
    merged_targets: list[_MergedTarget] = []
    for file in files:
        for name, target in file.targets.items():
            identity = _identity(file, target)
            for merged in merged_targets:
                poolable = (_can_pool(file, name, *member) for member in merged.members)
                if merged.identity == identity and all(poolable):
                    break
            else:
                merged = _MergedTarget(_labelled_name(file, name), identity)
                merged_targets.append(merged)
            merged.members.append((file, name))
    return merged_targets


def _labelled_name(file: ResultFile, name: str) -> str:
    """A file's label replaces the name of its only directory, and goes before any other name."""
    if not file.label:
        return name
    directories = [other for other, target in file.targets.items() if not target.image]
    return file.label if directories == [name] else f"{file.label}: {name}"


def _identity(file: ResultFile, target: Target) -> tuple[object, ...]:
    """Return the recorded facts in which two targets must agree to be one storage."""
    machine = file.run.machine
    # An image gets whichever loop device is free, so its device says nothing about it.
    device = "" if target.image else target.device
    return (
        *(file.label, target.name, target.filesystem, target.mount_options, device),
        *(target.volatile, target.image, target.asked, machine.kernel, machine.cpu, machine.cores),
    )


def _can_pool(file: ResultFile, name: str, other: ResultFile, other_name: str) -> bool:
    """Whether the records of two targets with the same identity may be counted together."""
    if _behave_differently(file.targets[name].mount, other.targets[other_name].mount):
        return False
    timed, other_timed = _what_was_timed(file, name), _what_was_timed(other, other_name)
    if timed and other_timed and _bank_kind(file) != _bank_kind(other):
        return False
    # Two machines of one make record the same facts, so a repeated measurement may well be of another
    # disk. It adds rounds only if the user gave both files one label, and it is not a mere copy.
    if timed & other_timed and (not file.label or _is_copy(file, other)):
        return False
    # What one release of a library does says nothing about another release.
    versions, other_versions = file.run.machine.libraries, other.run.machine.libraries
    return all(versions[key] == other_versions[key] for key in versions.keys() & other_versions)


def _behave_differently(first: MountFacts | None, second: MountFacts | None) -> bool:
    """A client's options may show in nothing else. A run probes only the faults that it was asked for."""
    if not (first and second):
        return False
    ours, theirs = (facts.model_dump(exclude_defaults=True) for facts in (first, second))
    return any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys() & _TELLING_FACTS)


def _is_copy(first: ResultFile, second: ResultFile) -> bool:
    return first.run == second.run and first.timings[:1] == second.timings[:1]


def _bank_kind(file: ResultFile) -> str:
    return file.run.bank.kind if file.run.bank else ""


def _what_was_timed(file: ResultFile, name: str) -> set[tuple[object, ...]]:
    return {
        (t.strategy, t.format, t.size_bytes, t.ranks, t.sustained_at_s is None)
        for t in file.timings
        if t.target == name
    }
