"""Tells which line of the user's own code a writer's thread is running.

A thread that waits in a paused system call cannot be asked where it is. So a trace function notes each
line of the user's code as it starts, in a table that every process forked from this one shares. The
thread's id picks its slot in the table. Two threads may get the same slot, and a killed thread never
clears its own, so each entry says whose it is and carries a checksum. In doubt, there is no line.
"""

import functools
import linecache
import mmap
import os
import site
import struct
import sys
import sysconfig
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from durabench.records.schema import SourceLine

_SLOTS, _SLOT_BYTES = 2048, 2048
#: A slot begins with the checksum and the length of its entry.
_HEADER = struct.Struct("<IH")
#: An entry begins with the thread's id, and a time at which that thread was alive.
_OWNER = struct.Struct("<Id")
_MOST_ENTRY_BYTES = _SLOT_BYTES - _HEADER.size
#: Noting a line takes about a microsecond. A thread that has run this many is left alone from then on,
#: so that a saver with a long loop in Python is not slowed towards its time limit.
_MOST_LINES_PER_THREAD = 200_000
_MOST_CALLERS = 5
_MOST_LINES_PER_STATEMENT, _MOST_TEXT_CHARACTERS = 6, 160
#: In ``/proc/ID/stat``, the place of the start time among the fields after the thread's name.
_START_TIME_FIELD = 19

_TABLE = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)
_LIBRARY_FOLDERS = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
        str(Path(__file__).parents[2]),
    )
)

_TraceFunction = Callable[[FrameType, str, Any], Any]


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

    def follow_new_thread(frame: FrameType, event: str, argument: object) -> _TraceFunction | None:
        return _Follower(module).start()(frame, event, argument)  # type: ignore[no-any-return]

    threading.settrace(follow_new_thread)
    _Follower(module).start()


def source_of(thread_id: int) -> SourceLine | None:
    """Return the line of a thread that waits in a system call, in a process forked from this one."""
    start = _slot_of(thread_id)
    checksum, length = _HEADER.unpack_from(_TABLE, start)
    entry = _TABLE[start + _HEADER.size : start + _HEADER.size + length]
    if len(entry) <= _OWNER.size or zlib.crc32(entry) != checksum:
        return None
    owner, alive_at_s = _OWNER.unpack_from(entry)
    # An earlier thread may have had the same id.
    if owner != thread_id or not _was_started_by(thread_id, alive_at_s):
        return None
    return _source_in(entry)


class _Follower:
    """Keeps one thread's slot up to date. Its entry has a row for each frame, the innermost first."""

    #: The follower of the current thread, as ``follower``.
    _of_thread = threading.local()

    def __init__(self, module: str) -> None:
        self._module = module
        self._rows = b""
        self._lines_left = _MOST_LINES_PER_THREAD
        self._take_slot()

    def start(self) -> _TraceFunction:
        """Become the current thread's trace function, and return that function."""
        # Python calls this for every function that starts, so it must turn libraries away quickly.
        shown_names: dict[str, str] = {}

        def on_call(frame: FrameType, event: str, argument: object) -> _TraceFunction | None:
            path = frame.f_code.co_filename
            if (shown := shown_names.get(path)) is None:
                module = str(frame.f_globals.get("__name__"))
                shown = shown_names[path] = _shown_name(path, module, self._module)
            return self._follow_frame(path, shown, frame.f_code.co_name) if shown else None

        self._of_thread.follower = self
        sys.settrace(on_call)
        return on_call

    @classmethod
    def after_fork(cls) -> None:
        """Move to a slot of the child's own, since the thread that forked has a new id there."""
        if follower := getattr(cls._of_thread, "follower", None):
            follower._take_slot()

    def _take_slot(self) -> None:
        thread_id = threading.get_native_id()
        self._start = _slot_of(thread_id)
        self._owner = _OWNER.pack(thread_id, time.clock_gettime(time.CLOCK_BOOTTIME))
        self._note(self._rows)

    def _follow_frame(self, path: str, shown: str, function: str) -> _TraceFunction:
        callers = self._rows
        rest = os.fsencode(f"\0{path}\0{shown}\0{function}\n") + callers

        def on_event(frame: FrameType, event: str, argument: object) -> _TraceFunction:
            try:
                if event == "line":
                    self._note(b"%d%b" % (frame.f_lineno or 0, rest))
                elif event == "return":
                    self._note(callers)
            except BaseException:
                # A signal's handler has raised, and Python stops tracing after that.
                self._note(b"")
                raise
            return on_event

        return on_event

    def _note(self, rows: bytes) -> None:
        self._lines_left -= 1
        if self._lines_left < 0:
            sys.settrace(None)
            rows = b""
        self._rows = rows
        entry = (self._owner + rows)[:_MOST_ENTRY_BYTES]
        slot = _HEADER.pack(zlib.crc32(entry), len(entry)) + entry
        _TABLE[self._start : self._start + len(slot)] = slot


os.register_at_fork(after_in_child=_Follower.after_fork)


def _slot_of(thread_id: int) -> int:
    return thread_id % _SLOTS * _SLOT_BYTES


def _shown_name(path: str, module: str, users_module: str) -> str:
    """Return a file's path from the folder that it was imported from, or "" if it is not the user's."""
    package = users_module.partition(".")[0]
    in_users_package = package != "durabench" and module.partition(".")[0] == package
    in_library = path.startswith("<") or _is_library_folder(os.path.dirname(path))
    if in_library and module != users_module and not in_users_package:
        return ""
    parts = path.split("/")
    depth = len(module.split(".")) + (parts[-1] == "__init__.py")
    return "/".join(parts[-depth:])


@functools.cache
def _is_library_folder(folder: str) -> bool:
    installed = not {"site-packages", "dist-packages"}.isdisjoint(folder.split("/"))
    return installed or os.path.join(os.path.realpath(folder), "").startswith(_LIBRARY_FOLDERS)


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
    rows = os.fsdecode(entry[_OWNER.size :]).split("\n")[:-1]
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
