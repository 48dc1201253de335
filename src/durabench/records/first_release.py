"""Gives the results of the first release the typed facts that later results record.

That release kept some facts only in names and sentences. This module is the one place that still
reads them from there. The names and sentences below are what it wrote, and so they never change.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from durabench.records.schema import (
    Cell,
    Event,
    Note,
    Outcome,
    Record,
    Run,
    StrategyFacts,
    Target,
    Trial,
)
from durabench.records.targets import MEMORY_FILESYSTEMS
from durabench.records.verdicts import EngineName, Fault, Reason, Verdict

#: That release did not record which states a search had to try. It trusted a sample of this many,
#: which misses a window of a seventh of the states about one time in twenty.
ENOUGH_STATES = 20

_PROVEN = re.compile(
    r"(durable|(rename|marker)\+fsync\+dirsync)(\+async)?|saver|model-loader|snapshot"
)
_NO_JOURNAL = " is ext4 without a journal"
_BLIND_CHECK = "--check does not mention {dir}"
_REASON_BY_DETAIL = {
    "hid the error": Reason.HID_ERROR,
    "values of no step": Reason.WRONG_VALUES,
    "steps are mixed": Reason.WRONG_VALUES,
}


def upgraded(records: Sequence[Record]) -> Sequence[Record]:
    """Return a file's records with the facts filled in. Those of a later release need nothing."""
    run = records[0]
    assert isinstance(run, Run)
    if run.wanted is not None:
        return records
    notes = [record.message for record in records if isinstance(record, Note)]
    found = {record.name: record for record in records if isinstance(record, Target)}
    targets = {name: _target(target, found, notes) for name, target in found.items()}
    names = dict.fromkeys((r.strategy, r.format) for r in records if isinstance(r, Cell))
    doubts = dict(_doubts(run, records, targets, notes))

    def upgrade(record: Record) -> Record:
        if isinstance(record, Run):
            strategies = record.strategies or [_facts(*name) for name in names]
            return record.model_copy(update={"strategies": strategies})
        if isinstance(record, Target):
            return targets[record.name]
        if isinstance(record, Trial):
            return record.model_copy(update={"events": list(map(_with_step, record.events))})
        if isinstance(record, Outcome) and (reason := _reason(record, doubts)):
            return record.model_copy(update={"reason": reason})
        return record

    return [upgrade(record) for record in records]


def _facts(name: str, format: str) -> StrategyFacts:
    return StrategyFacts(
        name=name,
        format=format,
        proven=bool(_PROVEN.fullmatch(name)),
        exposes_unfinished_files=name.startswith("new-file"),
        loader_verifies=format == "numpy",
    )


def _with_step(event: Event) -> Event:
    found = re.fullmatch(r"step ([0-9]{1,18})", event.label)
    return event.model_copy(update={"step": int(found[1])}) if found else event


def _target(target: Target, targets: dict[str, Target], notes: list[str]) -> Target:
    facts: dict[str, object] = {}
    host = targets.get(target.name.partition(" image on ")[2]) if target.image else None
    if host:
        facts["host_name"] = host.name
        facts["host_filesystem"] = host.filesystem
        facts["host_mount_options"] = host.mount_options
    if (host or target).name.startswith(("/", "./", "../")):
        facts["directory"] = (host or target).name
    if target.filesystem in MEMORY_FILESYSTEMS:
        facts["volatile"] = True
    if any(note.startswith(target.name + _NO_JOURNAL) for note in notes):
        facts["journal"] = False
    return target.model_copy(update=facts)


_CellKey = tuple[str, str, str, int, Fault]


def _key(record: Outcome | Trial) -> _CellKey:
    return record.target, record.strategy, record.format, record.ranks, record.fault


def _reason(outcome: Outcome, doubts: dict[_CellKey, Reason]) -> Reason | None:
    if outcome.verdict is not Verdict.INTACT:
        return next((r for words, r in _REASON_BY_DETAIL.items() if words in outcome.detail), None)
    if outcome.engine is EngineName.PLUG:
        return Reason.CUT_NOT_CONFIRMED
    return doubts.get(_key(outcome))


def _doubts(
    run: Run, records: Sequence[Record], targets: dict[str, Target], notes: list[str]
) -> Iterator[tuple[_CellKey, Reason]]:
    """Yield each cell whose passes do not show it to be safe, with the reason."""
    tried: dict[_CellKey, Counter[tuple[EngineName, int]]] = {}
    sampled = set()
    for record in records:
        if isinstance(record, Outcome) and record.fault is not Fault.NONE:
            tried.setdefault(_key(record), Counter())[record.engine, record.size_bytes] += 1
        elif isinstance(record, Trial) and record.states_tried < record.states_total:
            sampled.add(_key(record))
    for key, searches in tried.items():
        name, strategy, format, _, fault = key
        target, engines = targets[name], {engine for engine, _ in searches}
        # `crash` could be told to use one engine, so there only its note shows that it wanted more.
        dropped = f"{strategy} ({format}) on {name} got no {fault} from the model engine"
        wanted_model = run.command != "crash" or any(note.startswith(dropped) for note in notes)
        thin = key in sampled and max(searches.values()) < ENOUGH_STATES
        if any(note.startswith(_BLIND_CHECK) for note in notes):
            yield key, Reason.BLIND_CHECK
        elif EngineName.BLOCK in engines and target.journal is False:
            yield key, Reason.IMAGE_HAD_JOURNAL
        elif (
            engines == {EngineName.BLOCK} and ":" in strategy and wanted_model and not target.image
        ):
            yield key, Reason.NO_SECOND_OPINION
        elif thin and not _PROVEN.fullmatch(strategy):
            yield key, Reason.FEW_STATES
