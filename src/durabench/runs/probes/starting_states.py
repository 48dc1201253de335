"""Collects the crash states from which a recovery can start, in one run of the writer.

While the writer is paused before a call, its directory is just what a kill there would leave. So one run
gives all those states. Two more kinds are worked out from them: a kill inside a long write, and a power
cut that keeps every name but empties the new files that were not yet flushed.
"""

import mmap
import re
import stat
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from durabench.engines.live.attempt import Attempt, PausedCall, attempt
from durabench.records.schema import Action
from durabench.records.verdicts import Fault
from durabench.runs.probes.call_patterns import SeenCall, seen
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.subjects.strategy import StrategySubject
from durabench.subjects.subject import Progress
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.calls import FileCall
from durabench.system.syscalls.interceptor import intercepted

#: Of the like calls in one save, such as the writes to a file, a state is taken before these.
_SAMPLED_REPEATS = (1, 2, 16, 128, 1024)
_DIGITS = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class CrashPoint:
    """A place in a save that other saves have too: before its so-manieth call of one kind."""

    action: Action
    ordinal: int


@dataclass(frozen=True)
class StartingState:
    """The files that a first crash left, and how far the writer had come."""

    copy: DirectoryCopy
    progress: Progress
    #: Where the crash struck, in words such as "a kill before rename a -> b in step 2".
    words: str
    #: The call before which a kill leaves it. ``None`` if no such kill does.
    point: CrashPoint | None = None
    #: The mildest fault that leaves it.
    fault: Fault = Fault.KILL


@dataclass
class OrdinaryRun:
    """What one undisturbed run of the writer did, and what crashes in it would have left."""

    states: list[StartingState] = field(default_factory=list)
    #: The directory after each step was acknowledged, and before the next began to change it.
    clean: dict[int, DirectoryCopy] = field(default_factory=dict)
    #: The calls of each step's save.
    calls: dict[int, list[SeenCall]] = field(default_factory=dict)


def ordinary_run(subject: StrategySubject, scratch: Path, steps: Container[int]) -> OrdinaryRun:
    """Run the writer, and keep the distinct states of these steps. Raises ``ChildError`` if it fails."""
    collectors = []

    def strike(run: Attempt) -> None:
        collectors.append(_Collector(steps))
        collectors[-1].follow(run)

    if failure := attempt(subject, scratch, strike, explained=False).writer.failure:
        raise failure
    return collectors[-1].found


def ordinary_run_in(
    subject: StrategySubject, directory: Path, steps: Container[int]
) -> OrdinaryRun:
    """As ``ordinary_run``, but in this very directory, which is empty before and afterwards."""
    subject.prepare(directory)
    collector = _Collector(steps)
    with intercepted(subject.run, directory, subject.timeout_s) as writer:
        collector.follow(Attempt(writer, subject, directory, explained=False))
    if writer.failure:
        raise writer.failure
    remove_tree(directory)
    directory.mkdir()
    return collector.found


class _Collector:
    """Follows a writer from call to call, and copies its directory at the telling ones."""

    def __init__(self, steps: Container[int]) -> None:
        self.found = OrdinaryRun()
        self._steps = steps
        self._latest: DirectoryCopy | None = None
        self._last_kind: object = None
        self._repeats: Counter[object] = Counter()
        self._ordinals: Counter[tuple[int, Action]] = Counter()
        #: The inodes of the files that hold no flushed byte.
        self._unflushed: set[int] = set()
        #: The state before a long write that has just been let go, the file's inode, and its middle.
        self._long_write: tuple[StartingState, int, int] | None = None

    def follow(self, run: Attempt) -> None:
        self._run = run
        run.prepare_to_copy()
        for paused in run.calls():
            self._before(paused)
            run.release(paused)

    def _before(self, paused: PausedCall) -> None:
        if not (call := seen(paused)):
            return
        if self._long_write:
            self._tear(*self._long_write)
            self._long_write = None
        step = paused.step
        if step and step not in self.found.calls:
            self.found.calls[step] = []
            clean = self.found.clean[step - 1] = self._copy()
            if step in self._steps or step - 1 in self._steps:
                words = f"a kill between steps {step - 1} and {step}"
                self._add(StartingState(clean, Progress(step - 1, step - 1), words))
        if step:
            self.found.calls[step].append(call)
        if step in self._steps:
            self._sample(paused)
        self._follow_flushes(paused.call)

    def _sample(self, paused: PausedCall) -> None:
        call = paused.call
        self._ordinals[paused.step, call.action] += 1
        kind = paused.step, call.action, _DIGITS.sub("", " ".join(call.paths))
        middle = _middle_of_long_write(call, self._run)
        # The call before counts too, so that the end of a run of like calls is never skipped.
        pair, self._last_kind = (self._last_kind, kind), kind
        self._repeats.update([pair, (kind, bool(middle))])
        tears = middle and self._repeats[kind, True] == 1
        if not tears and self._repeats[pair] not in _SAMPLED_REPEATS:
            return
        point = CrashPoint(call.action, self._ordinals[paused.step, call.action])
        where = f"{call.action} {' -> '.join(call.paths)} in step {paused.step}"
        state = StartingState(self._copy(), paused.progress, f"a kill before {where}", point)
        self._add(state)
        if middle and tears:
            self._long_write = replace(state, words=f"a kill inside {where}", point=None), *middle
        emptied = state.copy.with_contents(dict.fromkeys(self._unflushed, b""))
        words = f"a power cut before {where}"
        self._add(StartingState(emptied, paused.progress, words, fault=Fault.POWER_CUT))

    def _tear(self, before: StartingState, inode: int, middle_bytes: int) -> None:
        """Add the state in which the last write stopped in its middle."""
        old, new = (_contents(copy, inode) for copy in (before.copy, self._copy()))
        if old is not None and new is not None:
            torn = before.copy.with_contents({inode: new[:middle_bytes] + old[middle_bytes:]})
            self._add(replace(before, copy=torn))

    def _follow_flushes(self, call: FileCall) -> None:
        if call.action not in ("write", "flush"):
            return
        if call.flushes_everything or not call.descriptor:
            self._unflushed.clear()
            return
        with suppress(OSError):
            inode = self._run.inode_of(call)
            if call.action == "flush" or call.synchronous:
                self._unflushed.discard(inode)
            elif not call.descriptor.stat().st_size:
                self._unflushed.add(inode)

    def _copy(self) -> DirectoryCopy:
        self._latest = self._run.copy(self._latest)
        # The number of a deleted file may be given to another.
        self._unflushed &= {f.inode for f in self._latest.files.values() if stat.S_ISREG(f.mode)}
        return self._latest

    def _add(self, state: StartingState) -> None:
        """Keep the state, unless one with the same files and the same promise is known."""
        if not any(
            known.progress.acked_step == state.progress.acked_step
            and known.copy == state.copy
            and known.fault in (Fault.KILL, state.fault)
            for known in self.found.states
        ):
            self.found.states.append(state)


def _contents(copy: DirectoryCopy, inode: int) -> bytes | None:
    return next((file.data for file in copy.files.values() if file.inode == inode), None)


def _middle_of_long_write(call: FileCall, run: Attempt) -> tuple[int, int] | None:
    """If the call writes several pages, return its file's inode and a page boundary inside the write."""
    if call.action != "write" or not call.descriptor or (call.size_bytes or 0) < 3 * mmap.PAGESIZE:
        return None
    try:
        inode, offset_bytes = run.inode_of(call), call.offset_bytes
    except OSError:
        return None
    if offset_bytes is None:
        return None
    middle_bytes = offset_bytes + (call.size_bytes or 0) // 2
    return inode, middle_bytes - middle_bytes % mmap.PAGESIZE
