"""How far a search may go.

A search has required states, which cover every acknowledgement and flush, and optional ones. By default
it tries all of the required states, and then optional ones for a while. A limit that the user sets holds
for both kinds, and a search that it stops among the required states is not known to be safe.
"""

import math
import time
from dataclasses import dataclass

#: With no limit from the user, even required states are tried only for this long.
_LONGEST_DEFAULT_S = 600.0
#: By default, optional states end once the loader has run this often, unless that took very little time.
_USUAL_LOADS, _SHORTEST_DEFAULT_S = 80, 5.0
#: Recording may use up a short time limit, so each recording gets this many required states regardless.
_FEWEST_STATES = 3


@dataclass(frozen=True)
class Budget:
    """The limits on one search. With none given, it tries every state."""

    states: float = math.inf
    seconds: float = math.inf
    #: The limits on optional states alone. After a failure they hold for required states too, since
    #: no further state can make the subject safe.
    optional_s: float = math.inf
    optional_loads: float = math.inf

    @classmethod
    def by_default(cls, optional_s: float) -> "Budget":
        return cls(math.inf, max(_LONGEST_DEFAULT_S, optional_s), optional_s, _USUAL_LOADS)


@dataclass(frozen=True)
class Share:
    """The part of what is left of a budget that one recording may spend, when others are to follow."""

    #: This is 1 unless a later recording has required states too.
    required: float = 1.0
    optional: float = 1.0


class Allowance:
    """Keeps one search to its budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._started_s = time.monotonic()
        self._share = Share()
        #: The states that had been tried, and the time that had passed, when this recording began.
        self._before, self._before_s = 0, 0.0
        self._loads, self._failed = 0, False
        self.tried = 0

    def begin_recording(self, share: Share) -> None:
        self._share, self._before, self._before_s = share, self.tried, self._elapsed_s()

    def spend(self, loads: int, failed: bool) -> None:
        """Count one more state. ``loads`` is how often the loader has run in the whole search."""
        self.tried += 1
        self._loads, self._failed = loads, self._failed or failed

    def allows_more(self) -> bool:
        """Whether a further recording, all of whose states are optional, could have any tried."""
        self.begin_recording(Share())
        return self.allows(required=False)

    def allows(self, required: bool) -> bool:
        """Whether another state of this kind may be tried."""
        budget = self._budget
        if self.tried - self._before >= (budget.states - self._before) * self._part(required):
            return False
        if required and self.tried - self._before < _FEWEST_STATES:
            return True
        if self._past(budget.seconds, required):
            return False
        if required and not self._failed:
            return True
        usual = self._loads >= budget.optional_loads and self._elapsed_s() > _SHORTEST_DEFAULT_S
        return not (usual or self._past(budget.optional_s, required))

    def _past(self, limit_s: float, required: bool) -> bool:
        left_s = limit_s - self._before_s
        return self._elapsed_s() >= self._before_s + left_s * self._part(required)

    def _part(self, required: bool) -> float:
        return self._share.required if required else self._share.optional

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started_s
