"""The likely cause of a failure and its fix, a line each, from the outcome and its trial's events.

Each rule fires only on what the events show. When none does there is no cause, rather than a guess.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from durabench.records.schema import Event, Outcome
from durabench.records.targets import option_without_flushes
from durabench.records.verdicts import EngineName, Fault, Reason, Verdict
from durabench.report.analysis.unflushed import (
    EventIndex,
    UnflushedState,
    exposure_after,
    lineage,
    parent,
)

_STAGE = "Write a temporary file, fsync it, rename it over the old one, then fsync the directory."


@dataclass(frozen=True)
class Cause:
    reason: str
    fix: str


@dataclass(frozen=True)
class _Case:
    outcome: Outcome
    #: At the fault, and at the end of the trial had there been no fault.
    then: UnflushedState
    end: UnflushedState
    #: The files that the next call on each would have written more of.
    unfinished: set[str]
    #: It writes and flushes several files, as a database does that keeps a journal.
    journalled: bool

    @property
    def power_cut(self) -> bool:
        return self.outcome.fault is Fault.POWER_CUT

    @property
    def damaged(self) -> bool:
        """Whether the loader found no whole checkpoint, not even an old one."""
        return self.outcome.verdict in (Verdict.LOST, Verdict.CORRUPT, Verdict.FAILED)

    @property
    def marked(self) -> bool:
        """Whether the trial tells its saves apart. An audited program's does not."""
        return self.end.begun > 0

    @property
    def in_flight(self) -> list[str]:
        """What the unfinished save had written."""
        if not self.marked:
            return [name for name in self.then.written if name in self.unfinished]
        return [name for name, save in self.then.written.items() if save > self.then.acked]


def likely_cause(
    outcome: Outcome, events: Sequence[Event], mount_options: str = ""
) -> Cause | None:
    if not outcome.verdict.unsafe:
        return None
    if outcome.fault is Fault.NONE:
        return _without_a_fault(outcome)
    if outcome.reason is Reason.HID_ERROR:
        return Cause(
            "The save hid the error and reported success.",
            "Let the error reach the caller, and keep the old checkpoint until the new one is whole.",
        )
    count = EventIndex(events).events_before(outcome)
    if outcome.fault is Fault.IO_ERROR and count and events[count - 1].action == "flush":
        count -= 1  # It failed, and so flushed nothing.
    coming = {event.paths[0]: event.action for event in reversed(events[count:]) if event.paths}
    unfinished = {name for name, action in coming.items() if action == "write"}
    flushed = {event.paths[0] for event in events if event.action == "flush" and event.paths}
    changed = {event.paths[0] for event in events if event.action == "write" and event.paths}
    then, end = exposure_after(events[:count]), exposure_after(events)
    case = _Case(outcome, then, end, unfinished, journalled=len(flushed & changed) > 1)
    rules = (_leftovers, _in_place, _deleted_early, _renamed_early, _acknowledged_early)
    cause = next(filter(None, (rule(case) for rule in rules)), None)
    # Without flushes any file may be incomplete, through no fault of the loader.
    cause = cause or _no_barriers(case, mount_options) or _incomplete_newest(case)
    return cause or _counted_on_early(case)


def _without_a_fault(outcome: Outcome) -> Cause | None:
    acked, loaded = outcome.acked_step, outcome.loaded_step
    if outcome.verdict is Verdict.CORRUPT and outcome.reason is Reason.WRONG_VALUES:
        return Cause(
            "Values came back changed with no fault, as when a background save takes no snapshot.",
            "Copy the tensors before save returns, and write the copy bit for bit.",
        )
    if acked is not None and loaded is not None and loaded < acked and str(loaded) > str(acked):
        return Cause(
            f"Step {loaded} was taken for newer than step {acked}, as when names sort as text.",
            "Compare steps as numbers, or pad them with zeros.",
        )
    return None


def _leftovers(case: _Case) -> Cause | None:
    if case.outcome.verdict is not Verdict.STUCK or not case.in_flight:
        return None
    return Cause(
        f"The next save trips over leftovers of the unfinished one, such as {case.in_flight[0]}.",
        "Remove or reuse leftovers at the start of a save.",
    )


def _in_place(case: _Case) -> Cause | None:
    exposed = case.in_flight + (list(case.then.unflushed) if case.power_cut else [])
    names = [name for name in exposed if name in case.end.rewritten]
    if not names or not case.damaged:
        return None
    return Cause(f"The only copy of {names[0]} is overwritten in place.", _STAGE)


def _deleted_early(case: _Case) -> Cause | None:
    then = case.then
    settled = then.acked
    if case.power_cut:
        pending = [*then.unflushed.values(), *(save for _, save in then.unlisted.values())]
        settled = min([settled, *(save - 1 for save in pending)])
    # Deleting an older checkpoint is harmless while a later one stands.
    names = [name for name, owner, deleter in then.deleted if settled <= owner < deleter]
    if not names or not case.damaged:
        return None
    state = "durable" if case.power_cut else "complete"
    return Cause(
        f"The old {names[-1]} is deleted or moved away before the new checkpoint is {state}.",
        "Delete the old checkpoint only after the new one and its directory have been flushed.",
    )


def _renamed_early(case: _Case) -> Cause | None:
    if case.outcome.fault is Fault.KILL or not (case.damaged and case.then.renamed_early):
        return None
    name = list(case.then.renamed_early)[-1]
    if not case.power_cut and name not in case.then.flushed_early and name not in case.end.flushed:
        return None  # Only a flush that fails can take its data away.
    if name in case.then.flushed_early:
        return Cause(
            f"Part of {name} is written after its fsync, as when a buffer empties only on close.",
            "Flush the file's own buffer first (file.flush() or fflush), and then fsync it.",
        )
    return Cause(
        f"{name} is renamed into place before its data is flushed.",
        "Fsync the file before the rename, and the directory after it.",
    )


def _acknowledged_early(case: _Case) -> Cause | None:
    if not case.power_cut or case.outcome.verdict is Verdict.STUCK:
        return None
    then, end = case.then, case.end
    if case.marked:
        files = [name for name, save in then.unflushed.items() if save <= then.acked]
        names = [name for name, (_, save) in then.unlisted.items() if save <= then.acked]
    else:
        files = [n for n in then.unflushed if n in end.unflushed and n not in case.unfinished]
        names = [n for n in then.unlisted if n in end.unlisted and n not in case.unfinished]
    # A name that every save rewrites was there, and flushed, from the start.
    names = [name for name in names if name not in end.rewritten]
    if files:
        too = " nor its directory" if names else ""
        return Cause(
            f"The save is acknowledged with no flush of {files[-1]}{too}.",
            "Fsync each file, and after any rename its directory, before reporting success.",
        )
    if names:
        name, folder = names[-1], parent(names[-1])
        return Cause(
            f"There is no directory flush after the {then.unlisted[name][0]} of {name}.",
            f"Open {'the directory' if folder == '.' else folder} and fsync it before reporting success.",
        )
    return None


def _no_barriers(case: _Case, mount_options: str) -> Cause | None:
    option = option_without_flushes(case.outcome.filesystem, mount_options)
    if not (option and case.power_cut) or case.outcome.engine is EngineName.MODEL:
        return None
    return Cause(
        f"The filesystem is mounted with {option}, so fsync does not empty the drive's cache.",
        f"Mount it without {option}.",
    )


def _incomplete_newest(case: _Case) -> Cause | None:
    renamed = case.end.staged | case.end.published
    names = [name for name in case.in_flight if renamed.isdisjoint(lineage(name))]
    if not names or not case.damaged:
        return None
    if case.journalled and not case.marked:
        return None  # It may well write in place by design.
    if not case.marked or case.end.acked < 2:
        # Too little of the trial was seen to tell a new name from one that is written again.
        return Cause(f"{names[0]} is left incomplete under the name it was written to.", _STAGE)
    return Cause(
        f"The loader resumes from the newest checkpoint, {names[0]}, although it is incomplete.",
        "Write under a temporary name and rename when whole, or fall back to the one before.",
    )


def _counted_on_early(case: _Case) -> Cause | None:
    """For an audited program, whose promises only its check understands."""
    if case.marked or not case.power_cut:
        return None
    renamed = [name for name, (how, _) in case.then.unlisted.items() if how == "rename"]
    changes = [f"deletion of {name}" for name in case.then.undeleted]
    changes += [f"rename of {name}" for name in renamed]
    if not changes:
        return None
    return Cause(
        f"The {changes[-1]} is counted on before its directory is flushed.",
        "Fsync the directory, and only then report success.",
    )
