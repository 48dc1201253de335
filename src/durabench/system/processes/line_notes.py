"""Notes which line of the user's own code each thread is running.

A thread that waits in a paused system call cannot be asked where it is. So a trace function notes each
line of the user's code as it starts, in a table that every process forked from this one shares. The
thread's id picks its slot in the table. Two threads may get the same slot, and a killed thread never
clears its own, so each entry says whose it is and carries a checksum.

An audited script's own Python loads this file too, so it uses only the standard library of Python 3.9.
"""

from __future__ import annotations

import functools
import mmap
import os
import site
import struct
import sys
import sysconfig
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Callable  # noqa: UP035

_SLOTS, _SLOT_BYTES = 2048, 2048
#: A slot begins with the checksum and the length of its entry.
_HEADER = struct.Struct("<IH")
#: An entry begins with the thread's id, and a time at which that thread was alive.
OWNER = struct.Struct("<Id")
_MOST_ENTRY_BYTES = _SLOT_BYTES - _HEADER.size
#: Noting a line takes about a microsecond. A thread that has run this many is left alone from then on,
#: so that a saver with a long loop in Python is not slowed towards its time limit.
_MOST_LINES_PER_THREAD = 200_000
TABLE_BYTES = _SLOTS * _SLOT_BYTES

#: The last of these is the table in use.
_TABLES = [mmap.mmap(-1, TABLE_BYTES)]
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


def follow(module: str) -> None:
    """Start to note the lines of this thread and of all later ones. ``module`` is the user's."""

    def follow_new_thread(frame: FrameType, event: str, argument: object) -> _TraceFunction | None:
        return _Follower(module).start()(frame, event, argument)  # type: ignore[no-any-return]

    threading.settrace(follow_new_thread)
    _Follower(module).start()


def use_file(path: str) -> None:
    """Keep the table in a file of ``TABLE_BYTES``, which processes that were not forked can share."""
    with open(path, "r+b") as file:
        _TABLES.append(mmap.mmap(file.fileno(), TABLE_BYTES))


@contextmanager
def using_file(path: str) -> Iterator[None]:
    use_file(path)
    try:
        yield
    finally:
        _TABLES.pop().close()


def entry_of(thread_id: int) -> bytes:
    """Return the entry in a thread's slot, or nothing if it is not whole."""
    table, start = _TABLES[-1], _slot_of(thread_id)
    checksum, length = _HEADER.unpack_from(table, start)
    entry = table[start + _HEADER.size : start + _HEADER.size + length]
    return entry if zlib.crc32(entry) == checksum else b""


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
        self._owner = OWNER.pack(thread_id, time.clock_gettime(time.CLOCK_BOOTTIME))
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
        _TABLES[-1][self._start : self._start + len(slot)] = slot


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
