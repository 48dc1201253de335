"""Steers one run in which saves overlap.

The older save is held at one of its calls. The job is then cued to start its newer saves, which go as
far as they can: to their end, or until they wait for the older one. Only then does the older go on.
"""

import os
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from durabench.engines.live.attempt import Attempt, PausedCall
from durabench.engines.live.named.planning import kind_of
from durabench.engines.live.named.rest import LOOK_INTERVAL_S, RestWatch
from durabench.subjects.named.overlap import OverlappingSaves
from durabench.subjects.named.variant import steps_after

#: A writer that sleeps or spins is given this part of its time limit to do something.
_SHARE_OF_TIME_LIMIT = 0.05
_NAME_CHANGES = ("rename", "link", "delete")
#: A call of the older save, by its action and how many such calls that save has made by then.
CallNumber = tuple[str, int]


@dataclass(frozen=True)
class Overlap:
    """One order in which saves overlap."""

    #: Where the older save is held. With ``None``, the saves run freely side by side.
    hold: CallNumber | None
    newer_saves: int = 1
    #: The newer save is in turn held at its first write, while the older one finishes.
    older_first: bool = False
    #: The last save pauses with its snapshot half taken, while those before it finish.
    pauses_in_copy: bool = False


class Moment(NamedTuple):
    """A point of an overlap: the end of the hold, an acknowledgement, or a change to a name."""

    #: It is equal for moments that are alike.
    kind: Hashable
    changes_a_name: bool


@dataclass
class Course:
    """What a run showed."""

    #: The older save was held where it was meant to be.
    struck: bool = False
    #: While it was held, the first newer save returned, and it wrote.
    newer_returned: bool = False
    newer_wrote: bool = False
    paused_in_copy: bool = False
    #: Each point at which a kill could tell something new.
    moments: list[Moment] = field(default_factory=list)
    #: The calls that the older save makes in the background.
    background: list[tuple[CallNumber, PausedCall]] = field(default_factory=list)


def in_background(paused: PausedCall, output: bytes) -> bool:
    """Whether the job's own thread could start another save while this call waits."""
    return paused.call.notification.thread_id not in steps_after(b"thread", output)


class Steering:
    """Follows a writer through one overlap, and ends it at the moment ``kill_at`` or after the last."""

    def __init__(
        self, run: Attempt, subject: OverlappingSaves, cue: int, kill_at: int | None
    ) -> None:
        self.course = Course()
        self._run, self._subject, self._cue, self._kill_at = run, subject, cue, kill_at
        self._held: list[PausedCall] = []
        self._counts: Counter[str] = Counter()
        #: How many acknowledgements have been seen. It is ``None`` until the overlap begins.
        self._acks: int | None = None
        #: Where the kill came, in words. No call runs from then on.
        self._killed = ""

    def follow(self, overlap: Overlap) -> None:
        older, run = self._subject.older_step, self._run
        run.point = how = f"with step {older + 1} begun while step {older} was being saved"
        if overlap.hold is not None:
            held = self._reach(overlap.hold)
            self.course.struck = held is not None
            if held:
                run.point = how = (
                    f"with step {older + 1} begun while step {older} waited at {held.call}"
                )
        else:
            self.course.struck = True
        self._acks = run.progress.saves_acked
        os.write(self._cue, b".")
        if self._held:
            self._newer_go_first(overlap)
        if overlap.pauses_in_copy:
            self._until(lambda: self._printed(b"copying") or self._printed(b"done"))
            self.course.paused_in_copy = self._printed(b"copying")
            self._until_rest(older + overlap.newer_saves - 1)
            self._moment("copying", "while the last snapshot was half taken")
            if not self._killed:
                os.write(self._cue, b".")
        self._until(lambda: self._printed(b"done"))
        self._until_rest(None)
        if overlap.newer_saves > 1:
            how += f", and step {older + 2} too"
        run.point = how + (f", killed {self._killed}" if self._killed else "")

    def _reach(self, wanted: CallNumber) -> PausedCall | None:
        """Hold the older save at that call, unless it ends without making it."""
        older = self._subject.older_step

        def is_wanted(paused: PausedCall) -> bool:
            if self._held or paused.progress.begun_step != older:
                return False
            if not in_background(paused, self._output):
                return False
            self._counts[paused.call.action] += 1
            number = (paused.call.action, self._counts[paused.call.action])
            self.course.background.append((number, paused))
            return number == wanted

        self._until(lambda: bool(self._held) or self._has_returned(older), is_wanted)
        # A handle that is no future cannot tell when its save has ended, so this wait has a limit.
        watch = self._new_watch()
        self._until(
            lambda: bool(self._held) or self._has_ended(older) or watch.out_of_time(), is_wanted
        )
        self._until_rest(None, is_wanted)
        return next(iter(self._held), None)

    def _newer_go_first(self, overlap: Overlap) -> None:
        def is_wanted(paused: PausedCall) -> bool:
            writes = paused.call.action == "write"
            self.course.newer_wrote |= writes
            return writes and overlap.older_first and len(self._held) == 1

        newer = self._subject.older_step + 1
        self._until(
            lambda: self._run.progress.begun_step >= newer or self._in_older_save, is_wanted
        )
        self._until_rest(newer + overlap.newer_saves - 1, is_wanted)
        self.course.newer_returned = self._has_returned(newer)
        self._moment("held", "while it waited")
        while self._held and not self._killed:
            self._release(self._held.pop(0))
            if self._held:
                self._until_rest(self._subject.older_step)

    @property
    def _in_older_save(self) -> bool:
        """Whether ``save`` has yet to return, as when it waits for a thread that is held."""
        return not self._has_returned(self._subject.older_step)

    def _has_returned(self, step: int) -> bool:
        return step in steps_after(b"background", self._output) or self._has_ended(step)

    def _has_ended(self, step: int) -> bool:
        return any(step in steps_after(word, self._output) for word in (b"ack", b"failed"))

    def _printed(self, word: bytes) -> bool:
        return bool(steps_after(word, self._output))

    @property
    def _output(self) -> bytes:
        return bytes(self._run.writer.output)

    def _until(
        self, reached: Callable[[], bool], holds: Callable[[PausedCall], bool] = lambda _: False
    ) -> None:
        while not (self._run.writer.finished or self._killed or reached()):
            self._take_call(holds)

    def _until_rest(
        self, awaited_step: int | None, holds: Callable[[PausedCall], bool] = lambda _: False
    ) -> None:
        """Wait until the writer can do no more. Timers are waited for until that step has ended."""
        watch = self._new_watch()
        while not self._run.writer.finished:
            awaiting = not (awaited_step is None or self._killed or self._has_ended(awaited_step))
            if self._take_call(holds):
                watch.stirred()
            if watch.at_rest({p.call.notification.thread_id for p in self._held}, awaiting):
                return

    def _new_watch(self) -> RestWatch:
        limit_s = _SHARE_OF_TIME_LIMIT * self._subject.timeout_s
        return RestWatch(self._run.writer.child.pid, limit_s)

    def _take_call(self, holds: Callable[[PausedCall], bool]) -> bool:
        """Hold or release the next call, and return whether there was one."""
        paused = self._run.poll(LOOK_INTERVAL_S)
        acks = steps_after(b"ack", self._output)
        while self._acks is not None and self._acks < len(acks):
            self._acks += 1
            self._moment(self._acks, f"after step {acks[self._acks - 1]} was acknowledged")
        if paused and (self._killed or holds(paused)):
            self._held.append(paused)
        elif paused:
            self._release(paused)
        return paused is not None

    def _release(self, paused: PausedCall) -> None:
        self._run.release(paused)
        if self._acks is not None and paused.call.action in _NAME_CHANGES:
            self._moment(kind_of(paused), f"after {paused.call}", changes_a_name=True)

    def _moment(self, kind: Hashable, words: str, changes_a_name: bool = False) -> None:
        if len(self.course.moments) == self._kill_at:
            self._killed = words
        self.course.moments.append(Moment(kind, changes_a_name))
