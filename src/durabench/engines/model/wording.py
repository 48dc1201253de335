"""A trace and its crash states in words, and as a trial's events."""

from durabench.engines.model import disk
from durabench.engines.model.persistence import History
from durabench.engines.model.states import ModelledState, fate, tree, version
from durabench.engines.model.trace import CallTrace, Operation, Print, Resize, Write
from durabench.engines.model.trace_builder import printable
from durabench.engines.timeline import Timeline
from durabench.records.schema import Event
from durabench.records.sizes import format_size

_SHOWN_CHARACTERS = 60
_SHOWN_LOSSES = 3


def events(trace: CallTrace) -> list[Event]:
    """A step's position is the number of the run's steps up to and with it."""
    timeline, output = Timeline(), bytearray()
    for position, step in enumerate(trace.steps[trace.start :], start=1):
        if isinstance(step.change, Print):
            output += step.change.text
            timeline.add_output(output, position)
        elif step.action:
            timeline.add_call(step.action, step.paths, position)
    return timeline.events


def point(history: History, state: ModelledState, killed: bool) -> str:
    """Where the fault struck, and for a power cut what it took."""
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
    """What had happened by the cut, with each run of writes to one file as one line."""
    lines: list[str] = []
    run: tuple[object, int, int] = (None, 0, 0)
    for step in history.trace.steps[history.trace.start : state.cut]:
        write = step.change if isinstance(step.change, Write) else None
        key = (write.node, step.call, step.paths) if write else None
        if write and key == run[0]:
            run = (key, run[1] + 1, run[2] + write.size_bytes)
            lines[-1] = f"{_call(step)} ({run[1]} calls, {format_size(run[2])})"
        else:
            run = (key, 1, write.size_bytes if write else 0)
            lines.append(_describe(step))
    return lines


def losses(history: History, state: ModelledState) -> list[str]:
    """How the state differs from what the program saw, the latest change first."""
    steps, cut = history.trace.steps, state.cut
    lines = []
    fates = {chosen.node: chosen for chosen in state.fates}
    for item in tree(history, state):
        if not history.pending(history.edits.get(item.number, {}), cut):
            continue
        chosen = fates.get(item.number) or fate(history, item.number, cut, state.others)
        whole, name = version(history, item.number, cut, cut), _shown(disk.label(item.path))
        if item.size_bytes != whole.size_bytes:
            lines.append(f"{name} has {item.size_bytes:,} bytes in place of {whole.size_bytes:,}")
        elif item.extents != whole.merged() and chosen.version == cut and len(chosen.patches) == 1:
            start, end = chosen.patches[0].start_bytes, chosen.patches[0].end_bytes
            lines.append(f"bytes {start:,} to {min(end, item.size_bytes):,} of {name} not written")
        elif item.extents != whole.merged():
            lines.append(f"{name} has its size but not all its data")
        elif chosen.version < cut and _lost_chmod(history, item.number, item.mode, cut):
            lines.append(f"chmod {name} undone")
    return lines + [f"{_call(steps[index])} undone" for index in reversed(state.undone)]


def _lost_chmod(history: History, node: int, mode: int, cut: int) -> bool:
    edits = (edit for index, edit in history.edits[node].items() if index < cut)
    modes = [edit.mode for edit in edits if not isinstance(edit, Write | Resize)]
    return bool(modes) and modes[-1] != mode


def _shown(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return text if text.isprintable() else repr(text)


def _call(step: Operation) -> str:
    return f"{_shown(step.call)} {' -> '.join(map(_shown, step.paths))}"


def _describe(step: Operation) -> str:
    if isinstance(step.change, Print):
        return f"printing {printable(step.change.text).strip()[:_SHOWN_CHARACTERS]!r}"
    if isinstance(step.change, Write):
        return f"{_call(step)} ({format_size(step.change.size_bytes)})"
    if isinstance(step.change, Resize):
        return f"{_call(step)} to {format_size(step.change.size_bytes)}"
    return _call(step)
