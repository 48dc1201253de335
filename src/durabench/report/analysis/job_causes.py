"""The rules that explain a failure by what the job did: it went on after an error, or it recovered."""

from collections.abc import Sequence

from durabench.records.schema import Action, Event, Outcome
from durabench.records.verdicts import Reason, Verdict
from durabench.report.analysis.cause_kinds import Cause, CauseKind
from durabench.report.analysis.event_index import failed_call
from durabench.report.analysis.history import last_touch
from durabench.report.analysis.unflushed import shows_saves

_ADVICE_BY_FAILED_ACTION: dict[Action | None, str] = {
    "write": " Check the count that each write returns, too: on a full disk it falls short.",
    "flush": " Do not retry an fsync, of a file or a directory: the second may succeed although "
    "what the first was to keep is gone.",
}
_CLEAN_UP = (
    "Undo in a `finally` block all that a save sets up, such as flags, locks and temporary files. "
    "Note what has been saved only once it is durable."
)
#: Reading a mapping past the end of its file gives this signal.
_BUS_ERROR = "(Bus error)"
_WRITES_IN_PLACE = (
    CauseKind.COPIES_INTO_PLACE,
    CauseKind.COPIES_INSTEAD_OF_RENAMING,
    CauseKind.OVERWRITES_IN_PLACE,
    CauseKind.EXPOSES_INCOMPLETE_FILE,
)


def _made_in_load(call: Event | None) -> bool:
    """Whether the strategy's ``load`` is the outermost of the user's functions that led to a call."""
    if call is None or call.source is None:
        return False
    return (call.source, *call.source.callers)[-1].function == "load"


def struck_the_load(outcome: Outcome, events: Sequence[Event]) -> bool:
    """Whether the failed call was one of ``load``. One scenario makes no save at all."""
    call = failed_call(outcome, events)
    only_loads = bool(outcome.scenario) and not shows_saves(events)
    return call is not None and (only_loads or _made_in_load(call))


def error_in_load(outcome: Outcome, events: Sequence[Event]) -> Cause | None:
    call = failed_call(outcome, events)
    if not call or call.action != "read" or outcome.verdict is Verdict.STUCK:
        return None
    return Cause(
        CauseKind.HIDES_ERROR_IN_LOAD,
        (),
        "load took the error to mean that the checkpoint is missing, damaged or at its end.",
        "Let any OSError but FileNotFoundError reach the caller, since it may be gone at the next "
        "try. Fall back or delete only when the bytes were read, and are wrong.",
        call=call,
    )


def hidden_error(outcome: Outcome, events: Sequence[Event]) -> Cause:
    """Name no file, because the outcome already says which call failed."""
    call = failed_call(outcome, events)
    return Cause(
        CauseKind.HIDES_ERROR,
        (),
        "The save hid the error and reported success.",
        "Let the error reach the caller, and keep the old checkpoint until the new one is whole."
        + _ADVICE_BY_FAILED_ACTION.get(call.action if call else None, ""),
        call=call,
    )


def counted_on_failed_save(outcome: Outcome, events: Sequence[Event]) -> Cause:
    return Cause(
        CauseKind.DELETES_EARLY,
        (),
        "The failed save left a checkpoint whose name was not durable. The next save counted it, and "
        "deleted the last durable one.",
        "Delete old checkpoints only after this save's own fsync of the directory has succeeded.",
        call=failed_call(outcome, events),
    )


def after_failed_save(outcome: Outcome, events: Sequence[Event]) -> Cause | None:
    """Explain a loss that came only once the job had gone on from the save with the failed call."""
    call = failed_call(outcome, events)
    if call is None:
        return None
    begins = [e.step for e in events if e.kind == "begin" and e.position < call.position]
    if not begins or (step := begins[-1]) is None:
        return None
    if outcome.acked_step is not None and outcome.acked_step > step:
        explanation = (
            f"The save of step {step} failed, and left something behind that spoilt the later save "
            f"of step {outcome.acked_step}, which reported success."
        )
        return Cause(CauseKind.NOT_RESET_AFTER_ERROR, (), explanation, _CLEAN_UP, call=call)
    if outcome.verdict is Verdict.STUCK and outcome.reason is Reason.WRITER_FAILED:
        return Cause(
            CauseKind.NOT_RESET_AFTER_ERROR,
            (),
            f"After one error in the save of step {step}, the job could not go on saving.",
            f"{_CLEAN_UP} A background thread must fail the future, and live on.",
            call=call,
        )
    return None


def blamed_on_load(cause: Cause, before: Sequence[Event]) -> Cause:
    """Reword a write in place if it was ``load`` that made it, since the save needs no change then."""
    if cause.kind not in _WRITES_IN_PLACE or not cause.paths:
        return cause
    touch = last_touch(cause.paths[0], before, "open", "write", "resize")
    if not touch or not _made_in_load(touch.event):
        return cause
    return Cause(
        CauseKind.WRITES_IN_LOAD,
        cause.paths,
        f"load writes {cause.paths[0]} in place, so a crash during the recovery leaves it incomplete.",
        "Repair as carefully as you save: rename a whole, flushed file into place, then fsync the "
        "directory. Or leave the files as they are until the next save.",
        call=touch.event,
    )


def deleted_while_needed(outcome: Outcome, events: Sequence[Event]) -> Cause | None:
    """Blame the deletion of a file that the loader's error names, in a run with no fault."""
    if outcome.verdict is not Verdict.LOST:
        return None
    words = outcome.detail.replace("'", " ").replace('"', " ").split()
    for event in reversed(events):
        if event.action != "delete" or not event.paths:
            continue
        path = event.paths[0]
        is_named = any(word == path or word.endswith(f"/{path}") for word in words)
        last = last_touch(path, events, "delete", "open", "rename", "link") if is_named else None
        if last and last.event is event:
            return Cause(
                CauseKind.DELETES_NEEDED_FILE,
                (path,),
                f"A save deleted {path}, which load still needs.",
                "Delete a file only if no checkpoint that you keep refers to it, however old it is.",
                call=event,
            )
    return None


def truncated_while_mapped(outcome: Outcome, events: Sequence[Event]) -> Cause | None:
    """Explain a writer that died of SIGBUS with no fault, by the last file that it opened or resized."""
    if outcome.reason is not Reason.WRITER_FAILED or _BUS_ERROR not in outcome.detail:
        return None
    call = next((e for e in reversed(events) if e.action in ("open", "resize") and e.paths), None)
    if call is None:
        return None
    return Cause(
        CauseKind.TRUNCATES_MAPPED_FILE,
        (call.paths[0],),
        f"The save truncated {call.paths[0]} while memory still mapped it, as the tensors of a load "
        "with mmap do.",
        "Write each checkpoint to a new file and rename it into place, or have load copy its tensors.",
        call=call,
    )
