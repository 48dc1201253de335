"""Shrinks a failure: it looks for a simpler crash state that fails with the same verdict.

The walk is greedy. It moves to the first simpler state that fails, and goes on from there. So it ends at
a state that cannot be made simpler in one step, which may not be the simplest of all.
"""

import time
from collections.abc import Callable, Iterator

from durabench.engines.judged import JudgedState, judge_here
from durabench.records.errors import UntestableError
from durabench.records.verdicts import Reason
from durabench.subjects.judge import Judge
from durabench.system.processes.children import ChildError

#: The walk begins no further state after so many, or after this long.
MOST_TRIES, _LONGEST_S = 48, 15.0


def shrink(
    failure: JudgedState, judge: Judge, allowed: Callable[[], bool]
) -> Iterator[JudgedState]:
    """Yield the smallest failure so far after each try, for as long as tries are ``allowed``."""
    smallest, ends_at_s = failure, time.monotonic() + _LONGEST_S
    try:
        candidates = iter(failure.planned.smaller())
        for _ in range(MOST_TRIES):
            if time.monotonic() > ends_at_s or not allowed():
                return
            if not (candidate := next(candidates, None)):
                return
            judged = judge_here(candidate, judge)
            struck = judged.state.reason is not Reason.FAULT_MISSED
            if struck and judged.judgement.verdict is failure.judgement.verdict:
                smallest, candidates = judged, iter(candidate.smaller())
            yield smallest
    except (UntestableError, ChildError, OSError):
        # The failure stands without a simpler one. Trouble that lasts will stop the next state too.
        return
