"""Runs the subject on the recorded disk, while the filesystem is either left alone or kept busy.

On a quiet filesystem a short save fits into one journal transaction, so it looks atomic even if it is
not. On a busy one, commits made for other programs flush what the subject forgot to flush. Each of these
*schedules* hides bugs that another shows, so the engine records a run under each.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from durabench.engines.block.disk import DIRECTORY, NEIGHBOUR, Disk
from durabench.engines.block.log import read_log
from durabench.engines.block.trace import BlockTrace, Mark
from durabench.engines.budget import Share
from durabench.records.errors import UntestableError
from durabench.records.names import quoted
from durabench.records.schema import WRITE_BACK_LABEL, SourceLine
from durabench.subjects.subject import Subject
from durabench.system.linux.mounts import write_back
from durabench.system.processes.children import ChildError
from durabench.system.processes.source_lines import source_of
from durabench.system.syscalls.calls import FileCall
from durabench.system.syscalls.interceptor import POLL_S, SyscallInterceptor, intercepted

#: A commit makes the filesystem's names and sizes durable. A write-back does so for file data too.
Force = Literal["forced journal commit", "forced write-back"]
COMMIT: Force = "forced journal commit"
WRITE_BACK: Force = WRITE_BACK_LABEL

_ALWAYS_FORCED_WRITES = 4
#: Recovery reads a journal block by block, and forcing makes it long. So it is emptied this often.
_REQUESTS_PER_JOURNAL = 64

# Closing or renaming a file can start the write-back of its data, and a journal commit may overtake
# that data. To make sure that the commit does, the disk holds its writes until the commit has begun.
_ACTIONS_THAT_START_WRITE_BACK = ("close", "rename")
#: A hold takes time, so only this many calls of each of those kinds get one.
_MOST_HOLDS = 12
#: If the subject makes no further call within this time, the commit is forced without one.
_COMMIT_DUE_S = 0.1
#: How long writes stay held once the commit is forced, and how long at most if it never is.
_HEAD_START_S, _LONGEST_HOLD_S = 0.02, 2.0


@dataclass(frozen=True)
class Schedule:
    """One pattern of background activity under which the subject is recorded."""

    name: str
    #: What the filesystem is forced to do before each of the subject's calls.
    force: Force | None
    #: Its part of what the earlier schedules have left of a budget.
    share: Share


SCHEDULES = (
    Schedule("quiet", None, Share(required=1 / 2, optional=1 / 3)),
    Schedule("commits", COMMIT, Share(required=3 / 4, optional=2 / 3)),
    Schedule("write-back", WRITE_BACK, Share()),
)


class _Marker:
    """Collects the marks of one run, and forces its commits and write-backs."""

    def __init__(
        self,
        disk: Disk,
        subject: Subject,
        schedule: Schedule,
        interceptor: SyscallInterceptor,
        neighbour: int,
    ) -> None:
        self.marks: list[Mark] = []
        #: Whether the subject is in a save under test. Nothing is forced in the others.
        self.in_focus = subject.progress(b"").in_focus
        self._subject, self._schedule = subject, schedule
        self._disk, self._interceptor, self._neighbour = disk, interceptor, neighbour
        self._output_bytes = 0
        #: How many requests the disk had served when the subject began its latest print.
        self._printing_at: int | None = None
        #: How many requests the disk had served when the journal was last empty.
        self._emptied_at = disk.recorder.requests
        self._holds: Counter[str] = Counter()
        #: While writes are held, the time at which to force a commit even if no call has come.
        self.due_s = math.inf
        interceptor.before_output = self._before_output

    def _before_output(self) -> None:
        """Note where a print begins, so that its mark lies there however late the text is read."""
        self.note_output()
        self._printing_at = self._disk.recorder.requests

    def note_output(self) -> None:
        """Add a mark for any new output."""
        if new := self._interceptor.output[self._output_bytes :]:
            was_in_focus = self.in_focus
            self.in_focus = self._subject.progress(bytes(self._interceptor.output)).in_focus
            if was_in_focus and not self.in_focus and self._schedule.force:
                # Nothing will be forced before the next call, and the last one must have its turn.
                self.force(self._schedule.force)
            self._output_bytes += len(new)
            text = new.decode(errors="replace").replace(str(self._disk.point / DIRECTORY), "{dir}")
            printed = quoted(text.strip()) if text.strip() else "the end of a line"
            self.add("output", f"printing {printed}", at=self._printing_at)

    def add(
        self,
        kind: Literal["call", "output", "commit", "end"],
        label: str,
        call: FileCall | None = None,
        at: int | None = None,
        source: SourceLine | None = None,
    ) -> None:
        """Add a mark after the requests so far, or after the first ``at`` requests."""
        self._printing_at = None
        self.marks.append(
            Mark(
                requests=self._disk.recorder.requests if at is None else at,
                output_bytes=self._output_bytes,
                kind=kind,
                label=_as_utf8(label),
                action=call.action if call else None,
                paths=tuple(map(_as_utf8, call.paths)) if call else (),
                synchronous=call.synchronous if call else False,
                source=source,
            )
        )

    def hold_writes_for(self, call: FileCall) -> None:
        """Hold the disk's writes if this call may start a write-back that a commit could overtake."""
        if call.action in _ACTIONS_THAT_START_WRITE_BACK and self._holds[call.action] < _MOST_HOLDS:
            self._holds[call.action] += 1
            self._disk.recorder.hold_writes(_LONGEST_HOLD_S)
            self.due_s = time.monotonic() + _COMMIT_DUE_S

    def force(self, force: Force) -> None:
        """Force a commit or a write-back, through a file that is not the subject's."""
        if self.due_s < math.inf:
            self._disk.recorder.hold_writes(_HEAD_START_S)
            self.due_s = math.inf
        self.add("commit", force)
        if force == COMMIT:
            self._disk.filesystem.row.commit(self._neighbour)
        else:
            write_back(self._neighbour)
        if (
            self._schedule.force
            and self._disk.recorder.requests > self._emptied_at + _REQUESTS_PER_JOURNAL
        ):
            self._disk.filesystem.row.empty_journal(self._neighbour)
            self._emptied_at = self._disk.recorder.requests


def _as_utf8(text: str) -> str:
    """Escape whatever in a file name is not UTF-8, so that a recording can store it."""
    return text.encode(errors="backslashreplace").decode()


def _worth_forcing(call: FileCall, writes: Counter[tuple[str, ...]]) -> bool:
    """Decide whether to force the filesystem before this call, and count it in ``writes``.

    Forcing is slow. So among many writes to one file, only the first few get it, and then those whose
    count is a power of two.
    """
    if call.action != "write":
        writes.pop(call.paths, None)
        return True
    count = writes[call.paths] = writes[call.paths] + 1
    return count <= _ALWAYS_FORCED_WRITES or count.bit_count() == 1


def record(
    disk: Disk, subject: Subject, schedule: Schedule, log: Path, alive: Callable[[], None]
) -> BlockTrace:
    """Run the subject once under a schedule, and return the trace.

    ``disk`` must hold the starting state, and send its new writes to ``log``. ``alive`` is called
    often, as a sign of progress.
    """
    with disk.mounted() as root, (root / NEIGHBOUR).open("ab", buffering=0) as neighbour:
        write_back(neighbour.fileno())
        start = disk.recorder.requests
        with intercepted(subject.run, root / DIRECTORY, subject.timeout_s) as interceptor:
            marker = _Marker(disk, subject, schedule, interceptor, neighbour.fileno())
            _follow(interceptor, marker, schedule, alive)
        # The commit goes first, because a rename loses its file when the new name becomes durable
        # before the data does.
        marker.add("end", "the end of the run")
        marker.force(COMMIT)
        marker.force(WRITE_BACK)
        end = disk.recorder.requests
    disk.recorder.check()
    if not any(mark.action not in (None, "flush", "close") for mark in marker.marks):
        raise UntestableError(
            "The run wrote nothing in the directory under test.", "Make it save its files there."
        )
    return BlockTrace(read_log(log)[:end], marker.marks, start, bytes(interceptor.output))


def _follow(
    interceptor: SyscallInterceptor, marker: _Marker, schedule: Schedule, alive: Callable[[], None]
) -> None:
    """Mark and allow each of the subject's calls until it ends. Raises ``ChildError`` if it fails."""
    writes: Counter[tuple[str, ...]] = Counter()
    while not interceptor.finished:
        call = interceptor.poll(min(POLL_S, marker.due_s - time.monotonic()))
        marker.note_output()
        alive()
        worth_forcing = call and _worth_forcing(call, writes)
        # Held writes wait for their commit only until the next call, or the end of the run.
        due = marker.due_s < (math.inf if call or interceptor.finished else time.monotonic())
        if schedule.force and ((worth_forcing and marker.in_focus) or due):
            marker.force(schedule.force)
        if call:
            # Among thousands of like writes, a few show which line makes them.
            source = source_of(call.notification.thread_id) if worth_forcing else None
            marker.add("call", str(call), call, source=source)
            if schedule.force == COMMIT and marker.in_focus:
                marker.hold_writes_for(call)
            interceptor.allow(call)
    interceptor.kill()
    marker.note_output()
    if interceptor.failure:
        raise ChildError(str(interceptor.failure))
