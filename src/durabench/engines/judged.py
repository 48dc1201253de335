"""Makes one planned state in this process, and has it judged."""

import time
from dataclasses import dataclass

from durabench.engines.engine import PlannedState
from durabench.subjects.judge import CrashState, Judge
from durabench.subjects.judgement import Judgement


@dataclass(frozen=True)
class JudgedState:
    """A crash state with its verdict. Its directory is gone by now."""

    planned: PlannedState
    state: CrashState
    judgement: Judgement
    #: How long it took to make the state, and to judge it.
    making_s: float
    judging_s: float
    #: It was tried besides the states of the plan, so it adds to their number.
    extra: bool = False


def judge_here(planned: PlannedState, judge: Judge) -> JudgedState:
    began_s = time.monotonic()
    with planned.open() as state:
        made_s = time.monotonic()
        judgement = judge.verdict_on(state)
    return JudgedState(planned, state, judgement, made_s - began_s, time.monotonic() - made_s)
