"""Runs the subject on the recorded disk, while the filesystem is left alone or kept busy.

On a quiet filesystem a short save fits into one transaction, which hides that it is not atomic. On a
busy one, other commits flush what the subject forgot to. So each schedule hides what another shows.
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
from durabench.records.errors import UntestableError
from durabench.records.names import quoted
from durabench.subjects.subject import Subject
from durabench.system.linux.mounts import write_back
from durabench.system.processes.children import ChildError
from durabench.system.syscalls.calls import FileCall
from durabench.system.syscalls.interceptor import SyscallInterceptor, intercepted

Force = Literal["forced journal commit", "forced write-back"]
COMMIT: Force = "forced journal commit"
WRITE_BACK: Force = "forced write-back"

_ALWAYS_FORCED_WRITES = 4

# Closing or renaming a file can start its write-back, and a commit may overtake that. Which comes
# first must not be left to chance, so the first few times the disk stands still for the commit.
_RACED_ACTIONS, _RACES = ("close", "rename"), 12
_RACE_S, _HEAD_START_S, _LONGEST_HOLD_S = 0.1, 0.02, 2.0


@dataclass(frozen=True)
class Schedule:
    name: str
    #: What happens before each call.
    force: Force | None
    #: Its part of a budget, and the states that it gets even when the time has run out.
    weight: int
    least_states: int


SCHEDULES = (
    Schedule("quiet", None, 3, 3),
    Schedule("commits", COMMIT, 4, 3),
    Schedule("write-back", WRITE_BACK, 2, 0),
)


class _Marker:
    def __init__(self, disk: Disk, gate: SyscallInterceptor, neighbour: int) -> None:
        self.marks: list[Mark] = []
        self._disk, self._gate, self._neighbour = disk, gate, neighbour
        self._output_bytes = 0
        self._printing_at: int | None = None
        self._races: Counter[str] = Counter()
        #: When a commit is due even without a call, because the disk is standing still for it.
        self.due_s = math.inf
        gate.before_output = self._before_output

    def _before_output(self) -> None:
        """Output is dated from when its write began, however late we come to read it."""
        self.note_output()
        self._printing_at = self._disk.recorder.requests

    def note_output(self) -> None:
        if new := self._gate.output[self._output_bytes :]:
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
    ) -> None:
        self._printing_at = None
        self.marks.append(
            Mark(
                requests=self._disk.recorder.requests if at is None else at,
                output_bytes=self._output_bytes,
                kind=kind,
                label=_valid(label),
                action=call.action if call else None,
                paths=tuple(map(_valid, call.paths)) if call else (),
            )
        )

    def race(self, call: FileCall) -> None:
        if call.action in _RACED_ACTIONS and self._races[call.action] < _RACES:
            self._races[call.action] += 1
            self._disk.recorder.hold_writes(_LONGEST_HOLD_S)
            self.due_s = time.monotonic() + _RACE_S

    def force(self, force: Force) -> None:
        if self.due_s < math.inf:
            self._disk.recorder.hold_writes(_HEAD_START_S)
            self.due_s = math.inf
        self.add("commit", force)
        (self._disk.filesystem.row.commit if force == COMMIT else write_back)(self._neighbour)


def _valid(text: str) -> str:
    """File names need not be UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _worth_forcing(call: FileCall, writes: Counter[tuple[str, ...]]) -> bool:
    """A long run of writes to one file is broken into at its first few, then at powers of two."""
    if call.action != "write":
        writes.pop(call.paths, None)
        return True
    count = writes[call.paths] = writes[call.paths] + 1
    return count <= _ALWAYS_FORCED_WRITES or count.bit_count() == 1


def record(
    disk: Disk, subject: Subject, schedule: Schedule, log: Path, alive: Callable[[], None]
) -> BlockTrace:
    """``disk`` holds the starting state, and writes to ``log``."""
    with disk.mounted() as root, (root / NEIGHBOUR).open("ab", buffering=0) as neighbour:
        write_back(neighbour.fileno())
        start = disk.recorder.requests
        with intercepted(subject.run, root / DIRECTORY, subject.timeout_s) as gate:
            marker = _Marker(disk, gate, neighbour.fileno())
            _follow(gate, marker, schedule, alive)
        # A commit that comes before the data is written back is where a rename loses its file.
        marker.add("end", "the end of the run")
        marker.force(COMMIT)
        marker.force(WRITE_BACK)
        end = disk.recorder.requests
    disk.recorder.check()
    if not any(mark.action not in (None, "flush", "close") for mark in marker.marks):
        raise UntestableError(
            "The run wrote nothing in the directory under test.", "Make it save its files there."
        )
    return BlockTrace(read_log(log)[:end], marker.marks, start, bytes(gate.output))


def _follow(
    gate: SyscallInterceptor, marker: _Marker, schedule: Schedule, alive: Callable[[], None]
) -> None:
    writes: Counter[tuple[str, ...]] = Counter()
    while not gate.finished:
        call = gate.poll(min(0.2, marker.due_s - time.monotonic()))
        marker.note_output()
        alive()
        worth_it = call and _worth_forcing(call, writes)
        due = marker.due_s < (math.inf if call or gate.finished else time.monotonic())
        if schedule.force and (worth_it or due):
            marker.force(schedule.force)
        if call:
            marker.add("call", str(call), call)
            if schedule.force == COMMIT:
                marker.race(call)
            gate.allow(call)
    gate.kill()
    marker.note_output()
    if gate.failure:
        raise ChildError(str(gate.failure))
