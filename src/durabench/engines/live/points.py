"""Orders a writer's calls, so that a search which is cut short has tried the most telling ones."""

import itertools
import random

from durabench.engines.live.attempt import PausedCall


def likeliest_first(calls: list[PausedCall], seed: int) -> list[PausedCall]:
    """Order the calls by how likely a fault there is to lose data.

    Later saves come first, because only they delete an old checkpoint. A run of like calls on one file
    is represented by its first, its last and one between. The rest of such runs come at the end.
    """
    chance = random.Random(seed)
    telling: list[PausedCall] = []
    rest: list[PausedCall] = []
    for _, group in itertools.groupby(calls, lambda c: (c.step, c.call.action, c.call.paths)):
        first, *others = group
        inner, last = others[:-1], others[-1:]
        chance.shuffle(inner)
        telling += [first, *inner[:1], *last]
        rest += inner[1:]
    chance.shuffle(telling)
    chance.shuffle(rest)
    return sorted(telling, key=lambda paused: (-paused.step, paused.call.action == "write")) + rest


def within_saves(calls: list[PausedCall]) -> list[PausedCall]:
    """Leave out calls after the last acknowledgement. They race the writer's end, and may not recur."""
    last_step = max((paused.step for paused in calls), default=0)
    return [paused for paused in calls if paused.progress.acked_step < last_step]


def first_of_each_step(calls: list[PausedCall]) -> list[PausedCall]:
    return list({paused.step: paused for paused in reversed(calls)}.values())
