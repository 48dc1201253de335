"""How far a search may go.

A search has required states, which make up its bound, and optional ones. By default it finishes its
bound, and then tries optional states for a few seconds. A limit that the user sets holds for both kinds,
and a search that it stops within the bound is not known to be safe. The user's limit on time also
interrupts whatever is still under way shortly after it.
"""

import math
import time
from dataclasses import dataclass, replace

from durabench.engines.costs import Cost

#: With no limit from the user, even required states are tried only for this long.
_LONGEST_DEFAULT_S = 600.0
#: Recording may use up a short time limit, so each recording still begins this many required states.
_FEWEST_STATES = 3
#: A worse verdict often lies near a failure. So a default search tries so many more required states,
#: unless they take this many times the time for optional ones.
_STATES_AFTER_FAILURE, _SLOWEST_AFTER_FAILURE = 8, 5
#: Work that is under way at the user's time limit gets this part of that limit again, or this long.
_OVERRUN_SHARE, _LEAST_OVERRUN_S = 0.1, 2.0


@dataclass(frozen=True)
class Budget:
    """The limits on one search. With none given, it tries every state."""

    states: float = math.inf
    seconds: float = math.inf
    #: The time for optional states, which the required ones do not use up. After a failure it also
    #: bounds the required states that are left, since no further state can make the subject safe.
    optional_s: float = math.inf
    #: Nothing more is tried after a failure, in this search or in any other of the run.
    fail_fast: bool = False
    #: At this time even a recording or a state that has begun is given up.
    interrupt_s: float = math.inf
    #: This search ends at its first failure, and the run goes on.
    one_failure: bool = False

    @classmethod
    def given(cls, states: float, seconds: float) -> "Budget":
        """Return the budget of a user who has set either limit."""
        overrun_s = max(_OVERRUN_SHARE * seconds, _LEAST_OVERRUN_S)
        return cls(states, seconds, interrupt_s=seconds + overrun_s)

    @classmethod
    def by_default(cls, optional_s: float) -> "Budget":
        return cls(math.inf, max(_LONGEST_DEFAULT_S, optional_s), optional_s)

    @property
    def is_default(self) -> bool:
        return self.optional_s < math.inf

    @property
    def ends_at_failure(self) -> bool:
        return self.fail_fast or self.one_failure

    def expected_s(self, cost: Cost) -> float:
        """Return how long a search of this cost should take within these limits."""
        optional_states = cost.optional_states
        if self.is_default:
            optional_states = min(optional_states, cost.usual_states)
        states_s = cost.required_states * cost.state_s
        states_s += min(optional_states * cost.state_s, self.optional_s)
        unlimited_s = cost.recording_s + min(states_s, self.states * cost.state_s)
        fewest_s = cost.recording_s + _FEWEST_STATES * cost.state_s
        return min(unlimited_s, max(self.seconds, fewest_s), self.interrupt_s)


@dataclass(frozen=True)
class Share:
    """The parts of what is left of a budget that one recording's two kinds of state may spend."""

    required: float = 1.0
    optional: float = 1.0
    #: A default budget also ends the optional states after so many, for a plan that has very many.
    usual_states: float = math.inf

    @property
    def more_required_follow(self) -> bool:
        """Whether a later recording has required states, for which this one leaves some budget."""
        return self.required < 1


@dataclass(frozen=True)
class _Spent:
    """What a search has used so far."""

    states: int = 0
    seconds: float = 0
    #: The part of those that went to states which a pass did not need.
    optional_states: int = 0
    optional_s: float = 0


class Allowance:
    """Keeps one search to its budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._started_s = time.monotonic()
        self._share = Share()
        #: What has been spent, and what had been when the present recording began.
        self._spent = self._before = _Spent()
        self._failed = False
        #: How many states had been tried when the first one failed.
        self._tried_at_failure = 0

    @property
    def tried(self) -> int:
        return self._spent.states

    @property
    def states_left(self) -> float:
        return self._budget.states - self._spent.states

    @property
    def failed(self) -> bool:
        return self._failed

    @property
    def failed_fast(self) -> bool:
        return self._failed and self._budget.ends_at_failure

    @property
    def interrupt_at_s(self) -> float:
        """The time on the monotonic clock at which the search gives up whatever it is doing."""
        return self._started_s + self._budget.interrupt_s

    @property
    def _state_s(self) -> float:
        """The mean time of the present recording's states, which is 0 before the first."""
        states = self._spent.states - self._before.states
        return (self._spent.seconds - self._before.seconds) / max(states, 1)

    def left_s(self, required: int, optional: int) -> float:
        """Estimate the rest of the search from its pace, given all the states of the present recording.

        A recording's share of the budget stands for its share of the work, which covers later ones.
        """
        budget, spent, share = self._budget, self._spent, self._share
        tried = spent.states - self._before.states
        required_left = max(required / share.required - min(tried, required), 0)
        optional_left = max(optional / share.optional - max(tried - required, 0), 0)
        if self._failed:
            required_left, optional_left = 0, required_left + optional_left
        if budget.is_default:
            optional_left = min(optional_left, share.usual_states - spent.optional_states)
        optional_s = min(optional_left * self._state_s, budget.optional_s - spent.optional_s)
        states_s = required_left * self._state_s + max(optional_s, 0)
        allowed_s = (budget.states - spent.states) * self._state_s
        return max(min(states_s, allowed_s, budget.seconds - spent.seconds), 0)

    def begin_recording(self, share: Share) -> None:
        self._spent = replace(self._spent, seconds=time.monotonic() - self._started_s)
        self._share, self._before = share, self._spent

    def spend(self, required: bool, failed: bool) -> None:
        """Count the state that has just been judged, and the time that it took."""
        last, now_s = self._spent, time.monotonic() - self._started_s
        self._spent = replace(last, states=last.states + 1, seconds=now_s)
        if self._failed or not required:
            self._spent = replace(
                self._spent,
                optional_states=last.optional_states + 1,
                optional_s=last.optional_s + now_s - last.seconds,
            )
        if failed and not self._failed:
            self._failed, self._tried_at_failure = True, self._spent.states

    def allows_shrinking(self) -> bool:
        """Whether the limits leave room to try a simpler state, and to record it beside a failure."""
        ends_s = time.monotonic() - self._started_s + self._state_s
        return self.states_left > 0 and ends_s < self._budget.seconds

    def spend_on_shrinking(self, states: int) -> None:
        """Count the time since the last state, but not against the time for optional ones."""
        now_s = time.monotonic() - self._started_s
        self._before = replace(
            self._before, seconds=self._before.seconds + now_s - self._spent.seconds
        )
        self._spent = replace(self._spent, states=self._spent.states + states, seconds=now_s)

    def allows_more(self) -> bool:
        """Whether a further recording, all of whose states are optional, could have any tried."""
        self.begin_recording(Share())
        return self.allows(required=False)

    def allows(self, required: bool, under_way: int = 0) -> bool:
        """Whether another state of this kind may be tried, after so many that have yet to end."""
        budget, spent, before = self._budget, self._spent, self._before
        part = self._share.required if required else self._share.optional
        states = spent.states + under_way

        def within(limit: float, used: float, used_before: float) -> bool:
            return used - used_before < (limit - used_before) * part

        if self.failed_fast:
            return False
        if not within(budget.states, states, before.states):
            return False
        if required and states - before.states < _FEWEST_STATES:
            return True
        if required and not self._failed:
            return within(budget.seconds, spent.seconds, before.seconds)
        # A state that a pass does not need is begun only if it should end in time.
        needed_s = (under_way + 1) * self._state_s
        if not within(budget.seconds, spent.seconds + needed_s, before.seconds):
            return False
        if budget.is_default and spent.optional_states + under_way >= self._share.usual_states:
            return False
        if required and states - self._tried_at_failure < _STATES_AFTER_FAILURE:
            return spent.optional_s + needed_s < _SLOWEST_AFTER_FAILURE * budget.optional_s
        return within(budget.optional_s, spent.optional_s + needed_s, before.optional_s)
