"""Tells which line of the user's own code a writer's thread is running.

It reads the table that ``line_notes`` keeps. In doubt, there is no line.
"""

import functools
import linecache
import os
from pathlib import Path

from durabench.records.schema import SourceLine
from durabench.system.processes import line_notes
from durabench.system.processes.line_notes import OWNER

_MOST_CALLERS = 5
_MOST_LINES_PER_STATEMENT, _MOST_TEXT_CHARACTERS = 6, 160
#: In ``/proc/ID/stat``, the place of the start time among the fields after the thread's name.
_START_TIME_FIELD = 19


def _seccomp_state() -> list[bytes]:
    """Return what the kernel says about this process's seccomp filters."""
    try:
        lines = Path("/proc/self/status").read_bytes().splitlines()
    except OSError:
        return []
    return [line for line in lines if line.startswith(b"Seccomp")]


_SECCOMP_STATE_AT_START = _seccomp_state()


def follow_users_code(module: str) -> None:
    """Start to note the lines of this thread and of all later ones, if an engine watches their calls.

    Every engine watches through a seccomp filter, so a timed save, which has none, is never slowed.
    The user's code is the package of ``module``, and all that is not Python's, durabench's or installed.
    """
    if _seccomp_state() == _SECCOMP_STATE_AT_START:
        return
    line_notes.follow(module)


def source_of(thread_id: int) -> SourceLine | None:
    """Return the line of a thread that waits in a system call, in a process forked from this one."""
    entry = line_notes.entry_of(thread_id)
    if len(entry) <= OWNER.size:
        return None
    owner, alive_at_s = OWNER.unpack_from(entry)
    # An earlier thread may have had the same id.
    if owner != thread_id or not _was_started_by(thread_id, alive_at_s):
        return None
    return _source_in(entry)


def _was_started_by(thread_id: int, time_s: float) -> bool:
    try:
        with open(f"/proc/{thread_id}/task/{thread_id}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split()
        return int(fields[_START_TIME_FIELD]) / os.sysconf("SC_CLK_TCK") <= time_s
    except (OSError, IndexError):
        return False


@functools.lru_cache(maxsize=1024)
def _source_in(entry: bytes) -> SourceLine | None:
    # What follows the last line break is a row that did not fit in the slot.
    rows = os.fsdecode(entry[OWNER.size :]).split("\n")[:-1]
    try:
        innermost, *callers = map(_line_in, rows[: _MOST_CALLERS + 1])
    except ValueError:
        return None  # No row was whole, or a path has a line break in it.
    return innermost.model_copy(update={"callers": tuple(callers)})


def _line_in(row: str) -> SourceLine:
    number, path, shown, function = row.split("\0")
    text = _statement_at(path, int(number))
    return SourceLine(file=shown, line=int(number), function=function, text=text)


def _statement_at(path: str, number: int) -> str:
    """Return the text of a line, with as many of the next as it takes to close its brackets."""
    linecache.checkcache(path)
    text = ""
    for offset in range(_MOST_LINES_PER_STATEMENT):
        line = linecache.getline(path, number + offset).partition("  #")[0].strip()
        text += line if text.endswith("(") or line.startswith(")") else f" {line}"
        if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
            break
    return text.strip()[:_MOST_TEXT_CHARACTERS]
