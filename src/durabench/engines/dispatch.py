"""Decides where each crash state is judged: in a lane, or alone in the search's own process.

Lanes must change no verdict. Yet a saver that takes a lock or a port, or that writes to a fixed path
outside its directory, *collides* with its twin in another lane. So a lane's pass counts, and all else
is tried again once the lanes have ended. After a failure there are no more lanes.
"""

from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace

from durabench.engines.budget import Allowance
from durabench.engines.engine import PlannedState, Recording
from durabench.engines.judged import JudgedState, judge_here
from durabench.engines.lanes import Lanes, Place, running_lanes
from durabench.records.verdicts import Verdict
from durabench.subjects.judge import Judge

#: Fewer states than this are not worth the forks, and each lane should get at least so many.
_FEWEST_FOR_LANES, _FEWEST_PER_LANE = 8, 2
#: A batch has at most this many states for each lane, since a plan may be too long to hold.
_BATCH_PER_LANE = 256
#: Each lane may get this many states ahead of one that is slow.
_AHEAD_PER_LANE = 16
#: A failure that does not recur is looked for in so many rounds, each first alone and then in lanes.
#: It was a collision if no state ever fails alone, and some do in this many rounds in lanes.
_ROUNDS, _ROUNDS_THAT_COLLIDE = 8, 3
_NEIGHBOURS = 2

#: A verdict, or ``None`` as a sign of life between verdicts.
Turn = JudgedState | None


class Dispatcher:
    """Has the states of one search judged, as far as its budget allows."""

    def __init__(self, judge: Judge, allowance: Allowance, lanes: int, silence_s: float) -> None:
        self._judge, self._allowance = judge, allowance
        self._lanes, self._silence_s = lanes, silence_s
        #: The latest states of the present recording that passed in a lane.
        self._passed: deque[PlannedState] = deque(maxlen=_BATCH_PER_LANE * lanes)
        #: Some state has begun, and its verdict is not settled.
        self.under_way = False
        #: The subject was shown to fail beside a twin, and never alone.
        self.collides = False
        #: A failure in a lane that neither recurred nor proved to be a collision.
        self.unexplained: JudgedState | None = None

    def turns(self, recording: Recording) -> Generator[Turn, None, None]:
        """Yield the verdicts in the order of the plan. The caller spends each before it takes more."""
        allowance, states = self._allowance, iter(recording.states)
        waiting: deque[PlannedState] = deque()
        self._passed.clear()
        while waiting or _take(states, waiting):
            if not allowance.allows(waiting[0].required):
                return
            # The first state is judged here, so that the lanes inherit whatever it sets up.
            place = recording.lane if allowance.tried and not allowance.failed else None
            count = self._fill_batch(states, waiting) if place else 1
            self.under_way = True
            if place and count > 1:
                yield from self._in_lanes(count, place, waiting)
            else:
                yield judge_here(waiting.popleft(), self._judge)
            self.under_way = False

    def _fill_batch(self, states: Iterator[PlannedState], waiting: deque[PlannedState]) -> int:
        """Take as many states as should fit the budget, and return how many lanes they are worth."""
        allowance = self._allowance
        if self._lanes == 1:
            return 1
        most = min(_BATCH_PER_LANE * self._lanes, allowance.states_left)
        while len(waiting) < most and allowance.allows(
            waiting[-1].required, under_way=len(waiting) // self._lanes
        ):
            if not _take(states, waiting):
                break
        if len(waiting) < _FEWEST_FOR_LANES:
            return 1
        return min(self._lanes, len(waiting) // _FEWEST_PER_LANE)

    def _in_lanes(self, count: int, place: Place, waiting: deque[PlannedState]) -> Iterator[Turn]:
        """Judge waiting states until one is in doubt, and then settle all that were begun."""
        batch, begun, told = list(waiting), 0, 0

        def may_begin() -> bool:
            ahead = begun - told
            if begun == len(batch) or ahead >= _AHEAD_PER_LANE * count:
                return False
            in_doubt = any(_in_doubt(lanes, index) for index in range(told, begun))
            return not in_doubt and self._allowance.allows(batch[begun].required, ahead)

        with running_lanes(count, place, batch, self._judge, self._silence_s) as lanes:
            while True:
                if lanes.has_idle and may_begin():
                    lanes.begin(begun)
                    begun += 1
                elif (judged := lanes.judged(told)) and _counts(judged):
                    self._passed.append(waiting.popleft())
                    told += 1
                    yield judged
                elif lanes.has_busy:
                    lanes.wait()
                else:
                    break
        if not begun or any(map(lanes.met_error, range(told, begun))):
            self._lanes = 1
        for judged in [lanes.judged(index) for index in range(told, begun)]:
            if self._allowance.failed:
                return
            if judged and judged.judgement.verdict.unsafe and not self.collides:
                waiting.popleft()
                yield from self._confirm(judged, place)
            else:
                yield judge_here(waiting.popleft(), self._judge)
        if self._lanes == 1:
            # A twin may have hidden a failure, just as it may have caused one.
            yield from self._look_again(list(self._passed))

    def _confirm(self, failure: JudgedState, place: Place) -> Iterator[Turn]:
        """Judge alone a state that failed in a lane. If it passes, find out why it failed.

        The cause is either a collision or a bug that shows only now and then. Such a bug fails as
        often alone as in lanes, so the same few states are tried in both ways, in turn.
        """
        self._lanes = 1
        yield self._afresh(failure.planned)
        sample = [failure.planned, *list(self._passed)[-_NEIGHBOURS:], failure.planned]
        collisions = 0
        for _ in range(_ROUNDS):
            yield from self._look_again(sample)
            if self._allowance.failed:
                return
            collisions += self._fails_in_lanes(sample, place)
            if collisions == _ROUNDS_THAT_COLLIDE:
                self.collides, self.unexplained = True, None
                break
        else:
            self.unexplained = failure

    def _look_again(self, states: list[PlannedState]) -> Iterator[Turn]:
        """Judge states alone that have passed before, up to the first that now fails."""
        for planned in states:
            if self._allowance.failed:
                return
            judged = self._afresh(planned)
            yield replace(judged, extra=True) if judged.judgement.verdict.unsafe else None

    def _afresh(self, planned: PlannedState) -> JudgedState:
        self._judge.forget()
        return judge_here(planned, self._judge)

    def _fails_in_lanes(self, sample: list[PlannedState], place: Place) -> bool:
        with running_lanes(2, place, sample, self._judge, self._silence_s, share=False) as lanes:
            # They start together, to give them every chance to collide.
            while lanes.has_busy:
                lanes.wait()
            for index in range(len(sample)):
                while lanes.has_busy and not lanes.has_idle:
                    lanes.wait()
                if lanes.has_idle:
                    lanes.begin(index)
        self._judge.forget()
        indexes = range(len(sample))
        found = filter(None, map(lanes.judged, indexes))
        # A collision can look like a shortage on the machine, which is an error and has no verdict.
        return any(map(lanes.met_error, indexes)) or any(j.judgement.verdict.unsafe for j in found)


def _take(states: Iterator[PlannedState], waiting: deque[PlannedState]) -> bool:
    """Move the plan's next state to the end of those that wait, and return whether it had one."""
    if state := next(states, None):
        waiting.append(state)
    return state is not None


def _counts(judged: JudgedState) -> bool:
    """Whether a lane's verdict stands. It does for a pass, and for an optional fault that missed."""
    verdict = judged.judgement.verdict
    return verdict is Verdict.INTACT or not (verdict.tested or judged.planned.required)


def _in_doubt(lanes: Lanes, index: int) -> bool:
    judged = lanes.judged(index)
    return lanes.met_error(index) or (judged is not None and not _counts(judged))
