"""The rules that say whether the saver, the mount or the server is at fault for a failure on a mount.

They go by ``MountFacts``, which tell what became of one file that was saved with every care. What that
save lost, no saver is blamed for, and no further flush is advised for. A mistake that a plain kill would
show is the saver's on any mount. The filesystem's name is never used.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from durabench.records.prospects import server_loses_flushed_data
from durabench.records.schema import Event, MountFacts, Outcome
from durabench.records.verdicts import EngineName, Fault, Reason, Verdict
from durabench.report.analysis import job_causes
from durabench.report.analysis.cause_kinds import UNFLUSHED_DATA, Cause, CauseKind, Party
from durabench.report.analysis.data_causes import named
from durabench.report.analysis.event_index import EventIndex, call_at
from durabench.report.analysis.mounts import drops_directory_flush
from durabench.report.analysis.unflushed import with_parents

#: Applies the rules for a local disk to a crash state.
LocalRules = Callable[[Outcome], Cause | None]

_NAME_EACH_STEP = (
    "Give each step a name of its own, write a marker last, and only then delete the old step."
)
_OR_SAVER = "Or use durabench.Saver."
#: The calls alone show these mistakes. The others are inferred from the loader's having failed.
_SHOWN_BY_THE_CALLS = (
    CauseKind.COPIES_INTO_PLACE,
    CauseKind.COPIES_INSTEAD_OF_RENAMING,
    CauseKind.OVERWRITES_IN_PLACE,
    CauseKind.REPLACES_IN_TWO_STEPS,
    CauseKind.DELETES_EARLY,
)
#: On a local disk, the fix for each of these relies on a rename or on the flush of a directory.
_MENDED_BY_A_MARKER = (
    *_SHOWN_BY_THE_CALLS,
    CauseKind.MOVES_POINTER_EARLY,
    CauseKind.REPLACES_FILES_SEPARATELY,
    CauseKind.EXPOSES_INCOMPLETE_FILE,
)


def applies(outcome: Outcome, facts: MountFacts) -> bool:
    """Another engine's power cut counts too, if the flushes that it would call for are known to fail."""
    if outcome.engine is EngineName.MOUNT:
        return outcome.fault is not Fault.NONE
    loses = facts.survives_client_loss is False or facts.survives_power_cut is False
    return loses and outcome.fault is Fault.POWER_CUT


def cause_on_a_mount(
    outcome: Outcome,
    events: Sequence[Event],
    facts: MountFacts,
    local_rules: LocalRules,
    survived_kills: bool,
) -> Cause | None:
    """Explain an unsafe state. ``survived_kills`` says that a search of kills passed."""
    if outcome.fault is Fault.LINK_LOSS and (cause := _hung_or_hid(outcome, events, facts)):
        return cause
    of_the_storage = _of_the_storage(outcome, events, facts)
    if not survived_kills and (mistake := _as_a_kill(outcome, events, local_rules)):
        # Once the storage may have lost an acknowledged save, the loader's failure proves nothing.
        before = events[: EventIndex(events).events_before(outcome)]
        in_doubt = outcome.reason is Reason.INSIDE_CALL or any(e.kind == "ack" for e in before)
        if mistake.kind in _SHOWN_BY_THE_CALLS or not (of_the_storage and in_doubt):
            return mistake
    if of_the_storage and of_the_storage.kind is not CauseKind.MOUNT_DROPS_DIRECTORY_FLUSH:
        return of_the_storage
    if outcome.fault is Fault.LINK_LOSS or facts.survives_client_loss is None:
        return None
    unflushed = local_rules(outcome.model_copy(update={"fault": Fault.POWER_CUT}))
    if outcome.fault is Fault.CLIENT_LOSS:
        return _of_data_alone(unflushed, "before you report success") or unflushed
    if not drops_directory_flush(facts):
        return unflushed if facts.survives_power_cut else None
    if not of_the_storage:
        return _of_data_alone(unflushed, "before any rename, and again after it")
    if not (of_data := _of_data_alone(unflushed, "before the rename, too")):
        return of_the_storage
    return replace(
        of_the_storage,
        explanation=f"{of_the_storage.explanation} {of_data.explanation}",
        fix=f"{of_the_storage.fix} {of_data.fix}",
        other_kinds=(of_data.kind,),
        at_fault=(Party.MOUNT, Party.SAVER),
    )


def with_fix_for_a_mount(cause: Cause, facts: MountFacts) -> Cause:
    """Replace a fix that needs an atomic rename, and advise only the flushes that this mount heeds."""
    if cause.kind not in _MENDED_BY_A_MARKER or not cause.paths:
        return cause
    if facts.survives_client_loss is False or server_loses_flushed_data(facts):
        flushes = []
    elif drops_directory_flush(facts):
        flushes = ["Fsync each file, the marker included."]
    else:
        flushes = ["Fsync each file, the marker included, and then its directory."]
    return replace(cause, fix=" ".join([_NAME_EACH_STEP, *flushes, _OR_SAVER]))


def client_keeps_data(facts: MountFacts) -> Cause:
    return Cause(
        CauseKind.MOUNT_KEEPS_DATA_ON_CLIENT,
        (),
        "The mount reports success while the data is still on the client. Even a file that was saved "
        "with every care was lost with the client, so no change to the saver can help.",
        facts.client_remedy or "Turn off the client's write-back cache.",
        at_fault=(Party.MOUNT,),
    )


def _as_a_kill(outcome: Outcome, events: Sequence[Event], local_rules: LocalRules) -> Cause | None:
    """Look for a mistake that needs no loss of unflushed data. A call that was cut may have no effect."""
    kill = outcome.model_copy(update={"fault": Fault.KILL})
    if outcome.reason is not Reason.INSIDE_CALL or not (call := call_at(outcome, events)):
        return local_rules(kill)
    after = kill.model_copy(update={"reason": None})
    before = after.model_copy(update={"position": max(call.position - 1, 0)})
    return local_rules(before) or local_rules(after)


def _of_the_storage(outcome: Outcome, events: Sequence[Event], facts: MountFacts) -> Cause | None:
    """Return the fault of the mount or the server that can explain the state, if there is one."""
    if outcome.fault is Fault.LINK_LOSS:
        return _link_mishandled(facts)
    if facts.survives_client_loss is False:
        return client_keeps_data(facts)
    torn_rename = _torn_rename(outcome, events)
    if outcome.fault is not Fault.POWER_CUT:
        return torn_rename
    if server_loses_flushed_data(facts):
        return Cause(
            CauseKind.SERVER_LOSES_FLUSHED_DATA,
            (),
            "The server answers before the data is on its disk. Its power cut lost even a file that "
            "was saved with every care, so no change to the saver can help.",
            facts.server_remedy or "Have the server flush each change before it answers.",
            at_fault=(Party.SERVER,),
        )
    dropped = _dropped_flush(outcome, events) if drops_directory_flush(facts) else None
    if outcome.verdict is Verdict.ROLLED_BACK:
        return dropped or torn_rename
    return torn_rename or dropped


def _torn_rename(outcome: Outcome, events: Sequence[Event]) -> Cause | None:
    call = call_at(outcome, events)
    if outcome.reason is not Reason.INSIDE_CALL or not call or call.action != "rename":
        return None
    return Cause(
        CauseKind.MOUNT_RENAMES_IN_STEPS,
        tuple(call.paths[-1:]),
        f"The mount's rename is not atomic. It made {named(call.paths[-1:])} with several "
        "requests, and the fault struck between two of them.",
        f"Do not rely on a rename here. {_NAME_EACH_STEP} {_OR_SAVER}",
        call=call,
        at_fault=(Party.MOUNT,),
    )


def _dropped_flush(outcome: Outcome, events: Sequence[Event]) -> Cause | None:
    """Blame the last name before the fault that its save follows with no flush of any file."""
    paths = [path for event in events for path in event.paths]
    folders = {".", *(name for path in paths for name in with_parents(path)[:-1])}

    for place in reversed(range(EventIndex(events).events_before(outcome))):
        call = events[place]
        if call.action not in ("rename", "link", "open") or not call.paths:
            continue
        name = call.paths[-1]
        # A file with data needs a flush on any storage, and that would have kept its name too.
        if call.action == "open" and any(e.action == "write" and name in e.paths for e in events):
            continue
        rest = itertools.takewhile(lambda event: event.kind != "ack", events[place + 1 :])
        if any(e.action == "flush" and folders.isdisjoint(e.paths) for e in rest):
            continue
        is_whole_file = call.action != "open" and name not in folders
        if is_whole_file:
            fix = "Fsync the file once more after the rename, as durabench.save and Saver do."
        else:
            fix = f"End each save by writing a marker file and fsyncing it. {_OR_SAVER}"
        return Cause(
            CauseKind.MOUNT_DROPS_DIRECTORY_FLUSH,
            (name,) if is_whole_file else (),
            f"The mount drops the flush of a directory, so the server may forget the name {name}.",
            fix,
            call=call,
            at_fault=(Party.MOUNT,),
        )
    return None


def _of_data_alone(cause: Cause | None, when: str) -> Cause | None:
    """Return a cause that is about unflushed data, less all that it says of directories."""
    if not cause or cause.kind not in UNFLUSHED_DATA:
        return None
    if cause.kind is CauseKind.WRITES_AFTER_FLUSH and not cause.other_kinds:
        return replace(cause, directory_flush_helps=False)
    return Cause(
        cause.kind,
        cause.paths,
        f"The saver counts on {named(cause.paths)} without having flushed the data.",
        f"Fsync each file {when}.",
        directory_flush_helps=False,
    )


def _hung_or_hid(outcome: Outcome, events: Sequence[Event], facts: MountFacts) -> Cause | None:
    """Explain the two failures that are peculiar to a dropped link."""
    if outcome.reason not in (Reason.HID_ERROR, Reason.WRITER_FAILED):
        return None
    if cause := _link_mishandled(facts):
        return cause
    if outcome.reason is Reason.HID_ERROR:
        return job_causes.hidden_error(outcome, events)
    return Cause(
        CauseKind.HANGS_AFTER_ERROR,
        (),
        "The job did not go on after the link had come back, although a plain save on this mount does.",
        "Let an error end the save, and bound every retry and every wait. A background thread must "
        "fail the future, and live on.",
    )


def _link_mishandled(facts: MountFacts) -> Cause | None:
    if facts.on_link_loss == "hangs":
        return Cause(
            CauseKind.MOUNT_HANGS,
            (),
            "Once its link has dropped, the mount never answers a call, even of a plain save.",
            "Mount it with options that make it reconnect, or give up with an error.",
            at_fault=(Party.MOUNT,),
        )
    if facts.on_link_loss != "vanishes":
        return None
    fix = "Mount it with options that make it wait for the server, or report the error."
    return Cause(
        CauseKind.MOUNT_HIDES_ERROR,
        (),
        "When its link drops, the mount lets every call succeed, although the file never arrives.",
        client_keeps_data(facts).fix if facts.survives_client_loss is False else fix,
        at_fault=(Party.MOUNT,),
    )
