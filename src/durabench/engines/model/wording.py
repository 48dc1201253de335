"""Describes a trace and its crash states for people: in outcomes, in replays and in the report."""

from collections import Counter
from itertools import groupby

from durabench.engines.model import disk
from durabench.engines.model.persistence import History
from durabench.engines.model.states import ModelledState, damage_in, tree, version
from durabench.engines.model.trace import STORE_CALL, CallTrace, Operation, Print, Resize, Write
from durabench.engines.model.trace_builder import printable
from durabench.engines.timeline import Timeline
from durabench.records.schema import Event
from durabench.records.sizes import format_size

_SHOWN_CHARACTERS = 60
_SHOWN_LOSSES = 3


def events(trace: CallTrace) -> list[Event]:
    """Return the run's events for the report. The run's first operation has position 1."""
    timeline, output = Timeline(), bytearray()
    sizes_bytes: Counter[int] = Counter()
    written_bytes: Counter[int] = Counter()
    # The operations that build the starting state have no events, but they give files their sizes.
    for position, operation in enumerate(trace.steps, start=1 - trace.start):
        change, file, overwrites = operation.change, None, None
        if isinstance(change, Write | Resize):
            file, overwrites = change.node, _overwrites(change, sizes_bytes)
        if isinstance(change, Write):
            # A file is given its size before it is mapped, and filling in those zeros destroys nothing.
            if operation.call == STORE_CALL:
                overwrites = change.offset_bytes < written_bytes[change.node]
            written_bytes[change.node] = max(written_bytes[change.node], change.end_bytes)
        if position < 1:
            continue
        if isinstance(change, Print):
            output += change.text
            timeline.add_output(output, position)
        elif action := operation.action:
            call, source = operation.call, operation.source
            timeline.add_call(action, operation.paths, position, call, file, overwrites, source)
    return timeline.events


def _overwrites(change: Write | Resize, sizes_bytes: Counter[int]) -> bool:
    """Return whether a change destroys bytes that its file had, and update that file's size."""
    old_bytes = sizes_bytes[change.node]
    if isinstance(change, Resize):
        sizes_bytes[change.node] = change.size_bytes
        return change.size_bytes < old_bytes
    if change.source_bytes is not None:
        sizes_bytes[change.node] = max(old_bytes, change.end_bytes)
    return change.offset_bytes < old_bytes


def point(history: History, state: ModelledState, killed: bool) -> str:
    """Say in one line where the fault struck and, for a power cut, what was lost."""
    trace = history.trace
    if state.cut == trace.start:
        return "before the first call"
    moment = _describe(trace.steps[state.cut - 1])
    if killed and state.fates:
        return f"inside {moment}"
    moment = "after the last call" if state.cut == len(trace.steps) else f"after {moment}"
    if killed:
        return moment
    lost = losses(history, state) or ["nothing lost"]
    more = [f"{len(lost) - _SHOWN_LOSSES} more"] if len(lost) > _SHOWN_LOSSES else []
    return f"{moment}: {'; '.join(lost[:_SHOWN_LOSSES] + more)}"


def operations(history: History, state: ModelledState) -> list[str]:
    """List what had happened by the cut. Consecutive writes to one file share a line."""
    lines: list[str] = []
    for _, group in groupby(history.trace.steps[history.trace.start : state.cut], _write_key):
        alike = list(group)
        sizes = [each.change.size_bytes for each in alike if isinstance(each.change, Write)]
        if len(sizes) > 1:
            lines.append(f"{_call(alike[0])} ({len(sizes)} calls, {format_size(sum(sizes))})")
        else:
            lines += map(_describe, alike)
    return lines


def _write_key(operation: Operation) -> tuple[int, str, tuple[str, ...]] | None:
    """Return a value that is equal for writes to one file by one system call."""
    return (
        (operation.change.node, operation.call, operation.paths)
        if isinstance(operation.change, Write)
        else None
    )


def losses(history: History, state: ModelledState) -> list[str]:
    """List how the state differs from what the program saw.

    Damaged files come first, and then the directory changes that were undone, latest first.
    """
    cut = state.cut
    lines = []
    for item in tree(history, state):
        if not history.files[item.number].pending(cut):
            continue
        damage = damage_in(history, state, item.number)
        whole, name = version(history, item.number, cut, cut), _escaped(disk.label(item.path))
        data_differs = item.extents != tuple(whole.extents)
        if item.size_bytes != whole.size_bytes:
            lines.append(f"{name} has {item.size_bytes:,} bytes in place of {whole.size_bytes:,}")
        elif data_differs and damage.version == cut and len(damage.patches) == 1:
            start, end = damage.patches[0].start_bytes, damage.patches[0].end_bytes
            lines.append(f"bytes {start:,} to {min(end, item.size_bytes):,} of {name} not written")
        elif data_differs:
            lines.append(f"{name} has its size but not all its data")
        elif history.files[item.number].mode(cut, cut) not in (None, item.mode):
            lines.append(f"chmod {name} undone")
    return lines + [
        f"{_call(history.trace.steps[index])} undone" for index in reversed(state.undone)
    ]


def _escaped(text: str) -> str:
    """Escape text that has line breaks or terminal control codes, as a file name may."""
    return text if text.isprintable() else repr(text)


def _call(operation: Operation) -> str:
    return f"{_escaped(operation.call)} {' -> '.join(map(_escaped, operation.paths))}"


def _describe(operation: Operation) -> str:
    if isinstance(operation.change, Print):
        return f"printing {printable(operation.change.text).strip()[:_SHOWN_CHARACTERS]!r}"
    if isinstance(operation.change, Write):
        return f"{_call(operation)} ({format_size(operation.change.size_bytes)})"
    if isinstance(operation.change, Resize):
        return f"{_call(operation)} to {format_size(operation.change.size_bytes)}"
    return _call(operation)
