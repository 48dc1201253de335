"""Finds the likely cause of an unsafe crash state, and its fix, from the calls that the writer made.

Each rule below recognises one well-known mistake, and applies only if the trial's events show it. When no
rule applies, the report gives no cause, since a wrong guess would send the user the wrong way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from durabench.records.schema import Event, Outcome, Target
from durabench.records.targets import option_without_flushes
from durabench.records.verdicts import EngineName, Fault, Reason, Verdict
from durabench.report.analysis.event_index import EventIndex
from durabench.report.analysis.unflushed import (
    UnflushedState,
    parent,
    unflushed_after,
    with_parents,
)

_USE_A_TEMPORARY_FILE = (
    "Write a temporary file, fsync it, rename it over the old one, then fsync the directory."
)
#: It takes this many saves to see whether each one writes a new name or the same name again.
_SAVES_TO_SEE_NAMING = 2


@dataclass(frozen=True)
class Cause:
    """Why a crash state was probably unsafe, and what to change, in a sentence each."""

    explanation: str
    fix: str


@dataclass(frozen=True)
class _CrashFacts:
    """What the rules know about one unsafe crash state and its trial."""

    outcome: Outcome
    target: Target
    at_fault: UnflushedState
    #: The state at the end of the trial, had there been no fault.
    at_end: UnflushedState
    #: The files on which the next call after the fault would have been a write.
    half_written: set[str]
    #: Whether the writer writes and flushes several files, as a database with a journal does.
    flushes_several_files: bool

    @property
    def power_cut(self) -> bool:
        return self.outcome.fault is Fault.POWER_CUT

    @property
    def nothing_whole(self) -> bool:
        """Whether the loader found no whole checkpoint, not even an old one."""
        return self.outcome.verdict in (Verdict.LOST, Verdict.CORRUPT, Verdict.FAILED)

    @property
    def saves_known(self) -> bool:
        """Whether the events say where each save begins. Those of an audited program do not."""
        return self.at_end.saves_begun > 0

    @property
    def in_flight(self) -> list[str]:
        """The files and folders that the unfinished save had written."""
        written = self.at_fault.written
        if not self.saves_known:
            return [name for name in written if name in self.half_written]
        return [name for name, save in written.items() if save > self.at_fault.saves_acked]


def likely_cause(
    outcome: Outcome, events: Sequence[Event], target: Target | None = None
) -> Cause | None:
    """Return the cause that the first applicable rule gives. ``events`` are the whole trial's."""
    if not outcome.verdict.unsafe:
        return None
    if outcome.fault is Fault.NONE:
        return _without_a_fault(outcome)
    if outcome.reason is Reason.HID_ERROR:
        return Cause(
            "The save hid the error and reported success.",
            "Let the error reach the caller, and keep the old checkpoint until the new one is whole.",
        )
    crash = _crash_facts(outcome, events, target or Target(name="", filesystem=outcome.filesystem))
    rules = (
        _leftovers,
        _overwritten_in_place,
        _deleted_early,
        _renamed_early,
        _acknowledged_early,
        # On a mount that drops flushes any file may be incomplete, so this goes before the later rules.
        _flushes_disabled,
        _no_journal,
        _incomplete_newest,
        _counted_on_early,
    )
    return next(filter(None, (rule(crash) for rule in rules)), None)


def _crash_facts(outcome: Outcome, events: Sequence[Event], target: Target) -> _CrashFacts:
    count = EventIndex(events).events_before(outcome)
    if outcome.fault is Fault.IO_ERROR and count and events[count - 1].action == "flush":
        count -= 1  # This flush is the call that was made to fail, so it flushed nothing.
    next_action = {e.paths[0]: e.action for e in reversed(events[count:]) if e.paths}
    flushed = {event.paths[0] for event in events if event.action == "flush" and event.paths}
    written = {event.paths[0] for event in events if event.action == "write" and event.paths}
    return _CrashFacts(
        outcome,
        target,
        at_fault=unflushed_after(events[:count]),
        at_end=unflushed_after(events),
        half_written={name for name, action in next_action.items() if action == "write"},
        flushes_several_files=len(flushed & written) > 1,
    )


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


def _leftovers(crash: _CrashFacts) -> Cause | None:
    if crash.outcome.verdict is not Verdict.STUCK or not crash.in_flight:
        return None
    return Cause(
        f"The next save trips over leftovers of the unfinished one, such as {crash.in_flight[0]}.",
        "Remove or reuse leftovers at the start of a save.",
    )


def _overwritten_in_place(crash: _CrashFacts) -> Cause | None:
    at_risk = crash.in_flight
    if crash.power_cut:
        at_risk += crash.at_fault.unflushed_files
    names = [name for name in at_risk if name in crash.at_end.overwritten]
    if not names or not crash.nothing_whole:
        return None
    return Cause(f"The only copy of {names[0]} is overwritten in place.", _USE_A_TEMPORARY_FILE)


def _deleted_early(crash: _CrashFacts) -> Cause | None:
    state = crash.at_fault
    # Find the newest save that is sure to survive this fault.
    surviving = state.saves_acked
    if crash.power_cut:
        pending = [
            *state.unflushed_files.values(),
            *(n.save for n in state.unflushed_names.values()),
        ]
        surviving = min([surviving, *(save - 1 for save in pending)])
    # It does no harm to delete a checkpoint that is older than that one.
    names = [d.path for d in state.deletions if surviving <= d.written_by < d.deleted_by]
    if not names or not crash.nothing_whole:
        return None
    ready = "durable" if crash.power_cut else "complete"
    return Cause(
        f"The old {names[-1]} is deleted or moved away before the new checkpoint is {ready}.",
        "Delete the old checkpoint only after the new one and its directory have been flushed.",
    )


def _renamed_early(crash: _CrashFacts) -> Cause | None:
    renamed = list(crash.at_fault.renamed_unflushed)
    if crash.outcome.fault is Fault.KILL or not (crash.nothing_whole and renamed):
        return None
    name = renamed[-1]
    if name in crash.at_fault.written_after_flush:
        return Cause(
            f"Part of {name} is written after its fsync, as when a buffer empties only on close.",
            "Flush the file's own buffer first (file.flush() or fflush), and then fsync it.",
        )
    if not crash.power_cut and name not in crash.at_end.flushed:
        return (
            None  # An I/O error loses written data only by failing its flush, and there was none.
        )
    return Cause(
        f"{name} is renamed into place before its data is flushed.",
        "Fsync the file before the rename, and the directory after it.",
    )


def _acknowledged_early(crash: _CrashFacts) -> Cause | None:
    if not crash.power_cut or crash.outcome.verdict is Verdict.STUCK:
        return None
    state, end = crash.at_fault, crash.at_end
    if crash.saves_known:
        files = [name for name, save in state.unflushed_files.items() if save <= state.saves_acked]
        names = [
            name for name, new in state.unflushed_names.items() if new.save <= state.saves_acked
        ]
    else:
        # With no acknowledgements to go by, blame only what is finished and will never be flushed.
        files = [n for n in state.unflushed_files if n in end.unflushed_files]
        names = [n for n in state.unflushed_names if n in end.unflushed_names]
        files = [name for name in files if name not in crash.half_written]
        names = [name for name in names if name not in crash.half_written]
    # A name that every save overwrites was already there, and flushed, before the trial began.
    names = [name for name in names if name not in end.overwritten]
    if files:
        also = " nor its directory" if names else ""
        return Cause(
            f"The save is acknowledged with no flush of {files[-1]}{also}.",
            "Fsync each file, and after any rename its directory, before reporting success.",
        )
    if names:
        name, folder = names[-1], parent(names[-1])
        change = "rename" if state.unflushed_names[name].by_rename else "creation"
        return Cause(
            f"There is no directory flush after the {change} of {name}.",
            f"Open {'the directory' if folder == '.' else folder} and fsync it before reporting success.",
        )
    return None


def _flushes_disabled(crash: _CrashFacts) -> Cause | None:
    option = option_without_flushes(crash.outcome.filesystem, crash.target.mount_options)
    # The model takes no notice of mount options, so they cannot explain what it finds.
    if not (option and crash.power_cut) or crash.outcome.engine is EngineName.MODEL:
        return None
    return Cause(
        f"The filesystem is mounted with {option}, so fsync does not empty the drive's cache.",
        f"Mount it without {option}.",
    )


def _no_journal(crash: _CrashFacts) -> Cause | None:
    renamed = [name for name, new in crash.at_fault.unflushed_names.items() if new.by_rename]
    on_image = crash.outcome.engine is EngineName.BLOCK
    if not (crash.target.journal is False and on_image and renamed and crash.nothing_whole):
        return None
    return Cause(
        f"The filesystem has no journal, so a cut during the rename over {renamed[-1]} can lose both "
        "the old file and the new.",
        "Use a filesystem with a journal, or give each checkpoint a name of its own, as Saver does.",
    )


def _incomplete_newest(crash: _CrashFacts) -> Cause | None:
    renamed = crash.at_end.renamed_names
    names = [name for name in crash.in_flight if renamed.isdisjoint(with_parents(name))]
    if not names or not crash.nothing_whole:
        return None
    if crash.flushes_several_files and not crash.saves_known:
        return None  # The program may be a database, which writes in place by design.
    if not crash.saves_known or crash.at_end.saves_acked < _SAVES_TO_SEE_NAMING:
        explanation = f"{names[0]} is left incomplete under the name it was written to."
        return Cause(explanation, _USE_A_TEMPORARY_FILE)
    return Cause(
        f"The loader resumes from the newest checkpoint, {names[0]}, although it is incomplete.",
        "Write under a temporary name and rename when whole, or fall back to the one before.",
    )


def _counted_on_early(crash: _CrashFacts) -> Cause | None:
    """Blame an audited program's unflushed rename or deletion, as its acknowledgements are unknown."""
    if crash.saves_known or not crash.power_cut:
        return None
    state = crash.at_fault
    changes = [f"deletion of {name}" for name in state.unflushed_deletions]
    changes += [f"rename of {name}" for name, new in state.unflushed_names.items() if new.by_rename]
    if not changes:
        return None
    return Cause(
        f"The {changes[-1]} is counted on before its directory is flushed.",
        "Fsync the directory, and only then report success.",
    )
