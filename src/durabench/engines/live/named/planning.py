"""What the plans of the named faults have in common."""

import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import TypeVar

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, PausedCall
from durabench.engines.live.states import state_of
from durabench.records.verdicts import Reason
from durabench.subjects.judge import CrashState

_T = TypeVar("_T")
#: A step, the number of a shard, or the random part of a temporary name.
_VARYING = re.compile(r"[0-9a-f]{8,}|[0-9]+")


def planned(make: Callable[[], CrashState], required: bool = True) -> PlannedState:
    return PlannedState(lambda: nullcontext(make()), required)


def state_after(run: Attempt) -> CrashState:
    """Return what a run left. Its writer must not have failed, since no call of it was made to fail."""
    if failure := run.writer.failure:
        return state_of(run, Reason.WRITER_FAILED, f"the writer {failure}")
    return state_of(run)


def only_state(run: Attempt, point: str, bound: str) -> Recording:
    """Return a recording of one run that has been made, where there is nothing more to try."""
    run.point = point
    recording = Recording.of([planned(lambda: state_after(run))], run.timeline.events)
    recording.bound = bound
    return recording


def kind_of(paused: PausedCall) -> Hashable:
    """Return a key that is equal for calls which do the same to like files, as to a save's shards."""
    return paused.call.action, tuple(_VARYING.sub("", path) for path in paused.call.paths)


def first_middle_and_last(items: Sequence[_T], kind: Callable[[_T], Hashable]) -> list[_T]:
    """Return at most three items of each kind, in their own order."""
    places: dict[Hashable, list[int]] = {}
    for place, item in enumerate(items):
        places.setdefault(kind(item), []).append(place)
    chosen = {alike[n] for alike in places.values() for n in (0, len(alike) // 2, -1)}
    return [items[place] for place in sorted(chosen)]
