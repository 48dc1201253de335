"""Turns a cause into the user's terms: the call to blame, what it left unflushed, and the code to add.

Code is offered only for the mistakes that one more flush mends. The others need the save rearranged.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from durabench.records.schema import Action, Event, SourceLine
from durabench.report.analysis import statements
from durabench.report.analysis.cause_kinds import UNFLUSHED_DATA, Cause, CauseKind
from durabench.report.analysis.data_causes import named
from durabench.report.analysis.history import Touch, history, last_touch
from durabench.report.analysis.unflushed import parent, unflushed_after, with_parents, within

_MAKES_A_NAME: tuple[Action, ...] = ("rename", "link", "mkdir", "open")
_WRITES: tuple[Action, ...] = ("write", "resize")
#: For each mistake, the kinds of call on its first file of which the last is the one to look at.
_BLAMED_ACTIONS: dict[CauseKind, tuple[Action, ...]] = {
    **dict.fromkeys(UNFLUSHED_DATA, _WRITES),
    CauseKind.TRIPS_OVER_LEFTOVERS: _MAKES_A_NAME,
    CauseKind.COPIES_INTO_PLACE: ("open", *_WRITES),
    CauseKind.COPIES_INSTEAD_OF_RENAMING: ("open", *_WRITES),
    CauseKind.OVERWRITES_IN_PLACE: ("open", *_WRITES),
    CauseKind.NEVER_FLUSHES_DIRECTORY: _MAKES_A_NAME,
    CauseKind.COUNTS_ON_UNFLUSHED_NAME: ("rename", "delete"),
    CauseKind.EXPOSES_INCOMPLETE_FILE: _MAKES_A_NAME,
    CauseKind.LOADS_TEMPORARY_FILE: _MAKES_A_NAME,
    CauseKind.SORTS_AS_TEXT: _MAKES_A_NAME,
}


class Place(StrEnum):
    """Where code goes, with respect to a line. A report shows the values."""

    BEFORE = "before"
    AFTER = "after"
    END_OF_BLOCK = "at the end of the block that begins at"
    #: The line is a part of a larger statement, so nothing can be put just after it.
    ONCE_DONE = "once this has run:"


@dataclass(frozen=True)
class Addition:
    """A flush to add to the user's code."""

    place: Place
    source: SourceLine
    #: What the code does, as an order such as "fsync model.pt".
    purpose: str
    code: str


def blamed_call(cause: Cause, events: Sequence[Event]) -> Event | None:
    """Return the call that shows the mistake. ``events`` are those before the fault."""
    if cause.call or not cause.paths:
        return cause.call
    path = cause.paths[0]
    if cause.kind in (CauseKind.DELETES_EARLY, CauseKind.REPLACES_IN_TWO_STEPS):
        removals = (e for e in reversed(events) if e.action in ("delete", "rename") and e.paths)
        return next((event for event in removals if within(event.paths[0], path)), None)
    touch = _last_with_a_line(path, events, _BLAMED_ACTIONS.get(cause.kind, ()))
    return touch.event if touch else None


def _last_with_a_line(
    path: str, events: Sequence[Event], actions: tuple[Action, ...]
) -> Touch | None:
    """Of a run of writes, the events keep the first and the last, and only one may have its line."""
    touch = last_touch(path, events, *actions)
    if touch and touch.event.action == "write" and not touch.event.source:
        return last_touch(touch.path, events[: touch.place], "write") or touch
    return touch


def not_flushed(cause: Cause) -> str:
    """Say what the mistake left unflushed, or nothing if it is not about a flush."""
    if cause.other_kinds:
        return ""
    if cause.kind in UNFLUSHED_DATA:
        return f"the data of {named(cause.paths)}"
    if cause.kind is CauseKind.NEVER_FLUSHES_DIRECTORY:
        names = "name" if len(cause.paths) == 1 else "names"
        return f"the {names} {named(cause.paths)}. A name is kept only by an fsync of its directory"
    return ""


def additions(cause: Cause, events: Sequence[Event], before_fault: int) -> list[Addition]:
    """Return the flushes that the cause's files lack. The first ``before_fault`` events had happened."""
    if cause.other_kinds:
        return []
    before = events[:before_fault]
    found: list[Addition | None] = []
    for path in cause.paths:
        if cause.kind is CauseKind.NEVER_FLUSHES_DIRECTORY:
            found.append(_flush_of_name(last_touch(path, before, *_MAKES_A_NAME), path))
        elif cause.kind is CauseKind.MOUNT_DROPS_DIRECTORY_FLUSH:
            found.append(_flush_after_rename(cause.call, path))
        elif cause.kind in UNFLUSHED_DATA:
            found.append(_flush_of_data(cause.kind, path, before))
            # Every file of a checkpoint is likely to lack the same, and this reads the whole trial.
            if path == cause.paths[0] and cause.directory_flush_helps:
                found += _flushes_of_names(path, events, before)
    # One line of a loop may have made many of the files.
    by_line = {(one.source, one.place): one for one in reversed(found) if one}
    return list(reversed(by_line.values()))


def _flush_of_data(kind: CauseKind, path: str, events: Sequence[Event]) -> Addition | None:
    if kind is CauseKind.WRITES_AFTER_FLUSH:
        return _emptying_of_buffer(last_touch(path, events, "flush"))
    since_write = itertools.takewhile(
        lambda touch: touch.event.action not in _WRITES, history(path, events)
    )
    renames = [touch for touch in since_write if touch.event.action in ("rename", "link")]
    if renames:
        return _flush_before_rename(renames[-1], path)
    opening, write = last_touch(path, events, "open"), _last_with_a_line(path, events, _WRITES)
    opened_at = opening.event.source if opening else None
    if opened_at and (file := statements.opened_as(opened_at.text)):
        code = f"{file}.flush()\nos.fsync({file}.fileno())"
        return Addition(Place.END_OF_BLOCK, opened_at, f"fsync {path}", code)
    if not write or not (source := write.event.source):
        return None
    expression = statements.made_path(source.text) if source == opened_at else None
    code = (
        _fsync(expression) if expression else _fsync("path", f"path is {path}, once it is closed")
    )
    return Addition(_after(source), source, f"fsync {path}", code)


def _emptying_of_buffer(flush: Touch | None) -> Addition | None:
    source = flush.event.source if flush else None
    if not source or not (file := statements.fsynced_file(source.text)):
        return None
    return Addition(Place.BEFORE, source, "empty the file's buffer", f"{file}.flush()")


def _flush_before_rename(rename: Touch, path: str) -> Addition | None:
    if not (source := rename.event.source):
        return None
    old, note = "path", f"path is {rename.event.paths[0]}"
    if paths := statements.renamed_paths(source.text):
        old, note = paths[0], ""
    if not rename.of_a_folder:
        return Addition(
            Place.BEFORE, source, f"fsync the file that becomes {path}", _fsync(old, note)
        )
    each = _fsync("os.path.join(folder, name)").replace("\n", "\n        ")
    loops = f"for folder, _, names in os.walk({old}):{_comment(note)}\n    for name in names:"
    return Addition(
        Place.BEFORE, source, "fsync each file of the folder", f"{loops}\n        {each}"
    )


def _flush_after_rename(rename: Event | None, path: str) -> Addition | None:
    if not rename or not (source := rename.source):
        return None
    paths = statements.renamed_paths(source.text)
    code = _fsync(paths[1]) if paths else _fsync("path", f"path is {path}")
    return Addition(_after(source), source, f"fsync {path} under its new name", code)


def _flushes_of_names(
    path: str, events: Sequence[Event], before: Sequence[Event]
) -> Iterator[Addition | None]:
    """Yield a flush for each name on the way to a file that its save acknowledges unflushed."""
    if not (write := last_touch(path, before, *_WRITES)):
        return
    acks = (n for n, event in enumerate(events) if event.kind == "ack" and n > write.place)
    if (end := next(acks, None)) is None:
        return
    at_ack = unflushed_after([event for event in events[:end] if event.kind != "commit"])
    for name in with_parents(path):
        if name in at_ack.unflushed_names:
            yield _flush_of_name(last_touch(name, events[:end], *_MAKES_A_NAME), name)


def _flush_of_name(making: Touch | None, path: str) -> Addition | None:
    if not making or not (source := making.event.source):
        return None
    if expression := statements.made_path(source.text):
        code = _fsync(f"os.path.dirname(os.path.abspath({expression}))")
    else:
        folder = parent(making.path)
        described = f"the directory that holds {making.path}" if folder == "." else folder
        code = _fsync("path", f"path is {described}")
    place = Place.END_OF_BLOCK if statements.opened_as(source.text) else _after(source)
    return Addition(place, source, f"fsync the directory that holds {path}", code)


def _after(source: SourceLine) -> Place:
    return Place.AFTER if statements.is_whole_statement(source.text) else Place.ONCE_DONE


def _fsync(expression: str, note: str = "") -> str:
    opening = f"descriptor = os.open({expression}, os.O_RDONLY){_comment(note)}"
    return f"{opening}\ntry:\n    os.fsync(descriptor)\nfinally:\n    os.close(descriptor)"


def _comment(note: str) -> str:
    # A path may have a line break in it, and what followed that would be code.
    return f"  # {note!r}" if not note.isprintable() else f"  # {note}" if note else ""
