"""Lanes, which are forked processes that make and judge crash states side by side.

A planned state cannot be sent to another process. So the lanes are forked once a batch of states is
known, and are then told each state's number. The judge's memory stays in the parent, which a lane asks
before it runs the loader. ``dispatch`` decides when lanes run, and which of their verdicts count.
"""

import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from durabench.engines.engine import PlannedState
from durabench.engines.judged import JudgedState
from durabench.records.errors import UntestableError
from durabench.records.sizes import MIB
from durabench.storage.facts import free_bytes
from durabench.storage.storage import Storage
from durabench.subjects.judge import CrashState, Judge, weighed
from durabench.subjects.judgement import Judgement
from durabench.subjects.subject import Subject, runs_alone
from durabench.system.machine import available_memory_bytes, usable_cores
from durabench.system.processes import waits
from durabench.system.processes.children import Channel, Child, ChildError, forked, readable

#: A lane holds this many copies of a checkpoint in memory, and this much more for each rank.
_COPIES_IN_MEMORY, _PROCESS_BYTES = 4, 256 * MIB
#: It holds this many copies of the subject's directory on disk.
_ROOMS_ON_DISK = 3
#: All lanes together take at most this part of the free memory, and of the free disk.
_SHARE_OF_FREE = 0.5
_SIGN_OF_LIFE_S = 1.0
_ALIVE, _READY = "alive", "ready"

#: Gives a lane a place of its own, as ``Recording.lane`` does.
Place = Callable[[int], AbstractContextManager[object]]


def lanes_that_fit(subject: Subject, storage: Storage) -> int:
    """Return how many lanes the cores, the memory and the disk allow. It is at least one."""
    if runs_alone(subject):
        return 1
    disk_bytes = max(_ROOMS_ON_DISK * subject.room_bytes, 1)
    memory_bytes = _COPIES_IN_MEMORY * subject.size_bytes + len(storage.hosts) * _PROCESS_BYTES
    if storage.target.volatile:
        memory_bytes += disk_bytes
    fit = min(available_memory_bytes() / memory_bytes, free_bytes(storage.directory) / disk_bytes)
    return max(min(usable_cores(), int(_SHARE_OF_FREE * fit)), 1)


@dataclass(frozen=True)
class _Report:
    """What a lane says of a state. It has no ``state`` if an error got in the way."""

    state: CrashState | None = None
    #: It is ``None`` if the same files were left to another check.
    checked: Judgement | None = None
    making_s: float = 0
    judging_s: float = 0


class Lanes:
    """The parent's handle on the lanes of one batch. States are named by their index in it."""

    def __init__(
        self, states: Sequence[PlannedState], judge: Judge, silence_s: float, share: bool
    ) -> None:
        self._states, self._judge, self._silence_s = states, judge, silence_s
        self._share = share
        self._idle: list[Child] = []
        #: Each busy lane's state. It is ``None`` while the lane enters or leaves its place.
        self._busy: dict[Child, int | None] = {}
        self._heard_s: dict[Child, float] = {}
        self._reports: dict[int, _Report] = {}
        #: The promises under which some lane has begun to check each digest.
        self._claimed: dict[Hashable, list[object]] = {}

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    @property
    def has_busy(self) -> bool:
        return bool(self._busy)

    def add(self, lane: Child) -> None:
        """Take on a lane that has just been forked. It is idle once it has entered its place."""
        self._expect(lane, None)

    def begin(self, index: int) -> None:
        lane = self._idle.pop()
        self._expect(lane, index)
        _send(lane, index)

    def judged(self, index: int) -> JudgedState | None:
        """Return a state's verdict, or ``None`` if there is none so far."""
        report = self._reports.get(index)
        if not (report and report.state):
            return None
        checked = report.checked or self._judge.recall(report.state)
        if not checked:
            return None
        judgement = weighed(checked, report.state)
        return JudgedState(
            self._states[index], report.state, judgement, report.making_s, report.judging_s
        )

    def met_error(self, index: int) -> bool:
        return index in self._reports and not self._reports[index].state

    def wait(self) -> None:
        """Deal with the next messages, if any come soon. A lost lane is an ``UntestableError``."""
        ready = readable([lane.channel.fileno() for lane in self._busy], waits.TICK_S)
        for lane in list(self._busy):
            if lane.channel.fileno() in ready or (not ready and lane.exited()):
                self._heard_s[lane] = time.monotonic()
                self._answer(lane)
            elif time.monotonic() > self._heard_s[lane] + self._silence_s:
                raise _lost(f"hung for {self._silence_s:.0f} s")

    def finish(self) -> None:
        """Let each lane end its state and leave its place, so that nothing is left half done."""
        while self._busy:
            self.wait()
        while self._idle:
            lane = self._idle.pop()
            self._expect(lane, None)
            _send(lane, None)
        while self._busy:
            self.wait()

    def _expect(self, lane: Child, index: int | None) -> None:
        self._busy[lane], self._heard_s[lane] = index, time.monotonic()

    def _answer(self, lane: Child) -> None:
        try:
            message = lane.receive(_SIGN_OF_LIFE_S)
        except ChildError as error:
            raise _lost(str(error)) from None
        if message == _ALIVE:
            return
        if isinstance(message, CrashState):
            _send(lane, not self._share or self._claim(message))
            return
        index = self._busy.pop(lane)
        if message is not None:
            self._idle.append(lane)
        if index is not None:
            self._reports[index] = message
            # A failure may come from a collision between lanes, so no other state inherits it.
            if message.checked and not message.checked.verdict.unsafe:
                self._judge.remember(message.state, message.checked)

    def _claim(self, state: CrashState) -> bool:
        """Return whether the lane that asks is the first to have these files under this promise."""
        promised, claimed = self._judge.promise(state), self._claimed.setdefault(state.digest, [])
        if promised in claimed or self._judge.recall(state):
            return False
        claimed.append(promised)
        return True


@contextmanager
def running_lanes(
    count: int,
    place: Place,
    states: Sequence[PlannedState],
    judge: Judge,
    silence_s: float,
    share: bool = True,
) -> Iterator[Lanes]:
    """Fork the lanes, which are dead with all that they started by the time the block ends.

    A lane that cannot have a place ends at once. One counts as hung after ``silence_s`` with no sign
    of life, which each of its own waits gives. Unless they ``share`` their checks, each state is
    checked even if its files are known.
    """
    lanes = Lanes(states, judge, silence_s, share)
    with ExitStack() as stack:
        for number in range(count):
            body = partial(_be_lane, place=partial(place, number), states=states, judge=judge)
            lanes.add(stack.enter_context(forked(body)))
        yield lanes
        lanes.finish()


def _lost(how: str) -> UntestableError:
    return UntestableError(
        f"A process that was judging crash states {how}.", "Check the free memory, and run again."
    )


def _send(lane: Child, message: object) -> None:
    try:
        lane.channel.send(message)
    except OSError:
        raise _lost("died") from None


def _be_lane(
    channel: Channel,
    place: Callable[[], AbstractContextManager[object]],
    states: Sequence[PlannedState],
    judge: Judge,
) -> None:
    told_s = time.monotonic()

    def alive() -> None:
        nonlocal told_s
        if time.monotonic() > told_s + _SIGN_OF_LIFE_S:
            told_s = time.monotonic()
            channel.send(_ALIVE)

    if torch := sys.modules.get("torch"):
        # Each lane has one core, on which the idle OpenMP threads of the others would spin.
        torch.set_num_threads(1)
    with waits.on_each_tick(alive), ExitStack() as stack:
        try:
            stack.enter_context(place())
        except (UntestableError, ChildError, OSError):
            pass  # The parent can still make the states itself.
        else:
            channel.send(_READY)
            while (index := channel.receive()) is not None:
                channel.send(_report(states[index], judge, channel))
    channel.send(None)


def _report(planned: PlannedState, judge: Judge, channel: Channel) -> _Report:
    began_s = time.monotonic()
    try:
        with planned.open() as state:
            made_s, facts = time.monotonic(), replace(state, keep=None)
            is_first = True
            if state.directory is not None and state.digest is not None:
                channel.send(facts)
                is_first = channel.receive()
            checked = judge.check(state) if is_first else None
    except (Exception, waits.OutOfTime):
        # The parent makes the state again, and so meets the same error unless lanes caused it.
        return _Report()
    return _Report(facts, checked, made_s - began_s, time.monotonic() - made_s)
