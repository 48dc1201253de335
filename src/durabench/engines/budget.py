"""How far a search may go.

A search has required states, which cover every acknowledgement and flush, and optional ones. By default
it tries all of the required states, and then optional ones for a while. A limit that the user sets holds
for both kinds, and a search that it stops among the required states is not known to be safe.
"""

import math
import time
from dataclasses import dataclass, replace

#: With no limit from the user, even required states are tried only for this long.
_LONGEST_DEFAULT_S = 600.0
#: Recording may use up a short time limit, so each recording gets this many required states regardless.
_FEWEST_STATES = 3


@dataclass(frozen=True)
class Budget:
    """The limits on one search. With none given, it tries every state."""

    states: float = math.inf
    seconds: float = math.inf
    #: The time for optional states, which the required ones do not use up. After a failure it also
    #: bounds the required states that are left, since no further state can make the subject safe.
    optional_s: float = math.inf
    #: Nothing more is tried after a failure.
    fail_fast: bool = False

    @classmethod
    def by_default(cls, optional_s: float) -> "Budget":
        return cls(math.inf, max(_LONGEST_DEFAULT_S, optional_s), optional_s)

    @property
    def is_default(self) -> bool:
        return self.optional_s < math.inf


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

    @property
    def tried(self) -> int:
        return self._spent.states

    @property
    def failed_fast(self) -> bool:
        return self._failed and self._budget.fail_fast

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
        self._failed |= failed

    def allows_more(self) -> bool:
        """Whether a further recording, all of whose states are optional, could have any tried."""
        self.begin_recording(Share())
        return self.allows(required=False)

    def allows(self, required: bool) -> bool:
        """Whether another state of this kind may be tried."""
        budget, spent, before = self._budget, self._spent, self._before
        part = self._share.required if required else self._share.optional

        def within(limit: float, used: float, used_before: float) -> bool:
            return used - used_before < (limit - used_before) * part

        if self.failed_fast:
            return False
        if not within(budget.states, spent.states, before.states):
            return False
        if required and spent.states - before.states < _FEWEST_STATES:
            return True
        if not within(budget.seconds, spent.seconds, before.seconds):
            return False
        if required and not self._failed:
            return True
        if budget.is_default and spent.optional_states >= self._share.usual_states:
            return False
        return within(budget.optional_s, spent.optional_s, before.optional_s)
