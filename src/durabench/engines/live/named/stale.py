"""Kills of a job that saves low steps among the higher ones of an earlier run.

Every state here has suffered the fault, since the stale steps lie there from the start. A kill between
two writes is left out, because it is no different from a kill with no stale steps.
"""

from collections import Counter
from functools import partial
from pathlib import Path

from durabench.engines.engine import Recording
from durabench.engines.live.attempt import Attempt, PausedCall, attempt
from durabench.engines.live.named.planning import (
    first_middle_and_last,
    kind_of,
    planned,
    state_after,
)
from durabench.engines.live.runner import Runner, unreachable_states
from durabench.subjects.judge import CrashState
from durabench.subjects.named.stale import AmongStaleSteps
from durabench.system.syscalls.selection import CHANGES

_BOUND = (
    "a job that goes back and one that starts afresh, each killed after every acknowledgement and "
    "every kind of change to a name"
)
_CHANGES_TO_NAMES = ("open", "resize", "rename", "link", "mkdir", "delete")


def kills_among_stale_steps(subject: AmongStaleSteps, scratch: Path) -> Recording:
    rehearsal, runner = attempt(subject, scratch, Attempt.run_to_end), Runner(subject, scratch)

    def killed(save: int | None, changes: int = 0) -> CrashState:
        return state_after(runner.run(partial(_kill, save=save, changes=changes), CHANGES))

    states = [planned(partial(killed, None))]
    for save in range(1, rehearsal.progress.saves_begun + 1):
        calls = [p for p in rehearsal.passed if p.progress.saves_begun == save and _changes(p)]
        numbered = list(enumerate(calls, 1))
        telling = dict(first_middle_and_last(numbered, lambda pair: kind_of(pair[1])))
        states.append(planned(partial(killed, save)))
        states += [planned(partial(killed, save, n), n in telling) for n, _ in numbered]
    states += unreachable_states(rehearsal)
    recording = Recording.of(states, rehearsal.timeline.events)
    recording.bound, recording.lane = _BOUND, runner.lane
    return recording


def _changes(paused: PausedCall) -> bool:
    return paused.call.action in _CHANGES_TO_NAMES


def _kill(run: Attempt, save: int | None, changes: int) -> None:
    """Kill the writer at its next call, once that save has begun and made so many changes."""
    made: Counter[int] = Counter()
    for paused in run.calls():
        begun = paused.progress.saves_begun
        if save is not None and (begun, made[begun]) >= (save, changes):
            run.point = f"among an earlier run's higher steps, killed before {paused}"
            return
        made[begun] += _changes(paused)
        run.release(paused)
    run.point = "among an earlier run's higher steps, after the last save"
