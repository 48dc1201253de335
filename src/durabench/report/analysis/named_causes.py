"""The rules that explain a failure under one of the faults that are asked for by name."""

from collections import Counter
from collections.abc import Sequence

from durabench.records.schema import Event, Outcome
from durabench.records.verdicts import Fault, Verdict
from durabench.report.analysis.cause_kinds import Cause, CauseKind
from durabench.report.analysis.event_index import EventIndex
from durabench.report.analysis.history import last_touch
from durabench.report.analysis.unflushed import UnflushedState, unflushed_after, with_parents

_FOLLOW_A_POINTER = (
    "Keep the name of the checkpoint that was saved last in a small file, and replace that by a "
    "rename. Have load follow it, and never delete the checkpoint that it names."
)


def named_cause(outcome: Outcome, events: Sequence[Event]) -> Cause | None:
    if outcome.fault is Fault.BIT_ROT:
        return _bit_rot(outcome)
    if outcome.fault is Fault.OVERLAP:
        return _overlap(events)
    before = events[: EventIndex(events).events_before(outcome)]
    if outcome.fault is Fault.STALE:
        return _stale_steps(outcome, before)
    return _clock(outcome, before)


def _bit_rot(outcome: Outcome) -> Cause | None:
    if outcome.verdict is Verdict.CORRUPT:
        return Cause(
            CauseKind.TRUSTS_DAMAGED_DATA,
            (),
            "No checksum that load checks covers the damaged bytes, so it returned them as good.",
            "Store a checksum of each whole file, and have load raise or fall back if it differs. "
            "torch.load does not check the checksums in its own files.",
        )
    if outcome.verdict is Verdict.LOST:
        return Cause(
            CauseKind.HIDES_DAMAGE,
            (),
            "load neither fell back to an older checkpoint nor said that a file is damaged.",
            "Raise an error that names the damaged file. Never return None for it, or the job "
            "will start again from nothing.",
        )
    return None


def _overlap(events: Sequence[Event]) -> Cause | None:
    """The events are of a run in which no save was held, so they show only what each save does."""
    at_end = unflushed_after(events)
    if at_end.overwritten:
        return None  # Such a saver loses data to a kill, even if it makes one save at a time.
    renames = [event for event in events if event.action == "rename" and event.paths]
    staged = Counter(event.paths[0] for event in renames if event.paths[0] not in at_end.files)
    shared = next((path for path, saves in staged.items() if saves > 1), None)
    making = last_touch(shared, events, "open", "mkdir") if shared else None
    explanation = "A save can start before the one in the background has ended, and they interfere."
    return Cause(
        CauseKind.LETS_SAVES_OVERLAP,
        (),
        f"{explanation} Every save writes to {shared}, for one." if making else explanation,
        "Begin each save by waiting for the one before, and only then copy the tensors.",
        call=making.event if making else None,
    )


def _stale_steps(outcome: Outcome, before: Sequence[Event]) -> Cause | None:
    if deletion := _deletion_of_the_newest(before):
        return Cause(
            CauseKind.PREFERS_HIGHEST_STEP,
            (deletion.paths[0],),
            f"The new {deletion.paths[0]} is deleted by the save that made it, and the earlier "
            "run's higher steps are kept.",
            _FOLLOW_A_POINTER,
            call=deletion,
        )
    acked, loaded = outcome.acked_step, outcome.loaded_step
    if (
        outcome.verdict is not Verdict.ROLLED_BACK
        or acked is None
        or loaded is None
        or loaded < acked
    ):
        return None
    return Cause(
        CauseKind.PREFERS_HIGHEST_STEP,
        (),
        f"The earlier run's step {loaded} is preferred to step {acked}, which was saved after it.",
        _FOLLOW_A_POINTER,
    )


def _clock(outcome: Outcome, before: Sequence[Event]) -> Cause | None:
    last = next((event for event in reversed(before) if event.kind != "begin"), None)
    # A state in the middle of a save has met a kill too, and that may be all that is wrong.
    if last is None or last.kind != "ack" or outcome.verdict is Verdict.STUCK:
        return None
    deletion = _deletion_of_the_newest(before)
    explanation = "No save was cut short, so the saver tells the newest checkpoint by a time."
    return Cause(
        CauseKind.ORDERS_BY_TIME,
        (),
        f"{explanation} It deleted the new {deletion.paths[0]}." if deletion else explanation,
        "Order checkpoints by a number in their names, in load and when deleting old ones. Use "
        "neither the files' times nor the time of day.",
        call=deletion,
    )


def _deletion_of_the_newest(events: Sequence[Event]) -> Event | None:
    """Return the call by which the last save to be acknowledged deleted what it had just published."""
    acks = [count for count, event in enumerate(events, 1) if event.kind == "ack"]
    state, found = UnflushedState(), None
    for event in events[: max(acks, default=0)]:
        if event.kind == "begin":
            found = None
        elif (
            event.action == "delete" and event.paths and _is_newly_published(event.paths[0], state)
        ):
            found = found or event
        state.follow(event)
    return found


def _is_newly_published(path: str, state: UnflushedState) -> bool:
    """A backup gets its name by a rename too, but its data is an earlier save's."""
    file = state.files.get(path)
    renamed = any(state.save in state.renamed_to.get(name, ()) for name in with_parents(path))
    return renamed and file is not None and file.has_data and file.made_by == state.save
