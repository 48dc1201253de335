"""Orders a writer's calls, so that a search cut short has tried the telling ones."""

import itertools
import random

from durabench.engines.live.attempt import PausedCall


def likeliest_first(stops: list[PausedCall], seed: int) -> list[PausedCall]:
    """The last save, which rotates, before the others. Within a run of writes, its two ends and one
    seeded write between them; the rest of every such run comes last, in seeded order."""
    chance = random.Random(seed)
    telling: list[PausedCall] = []
    rest: list[PausedCall] = []
    for _, group in itertools.groupby(stops, lambda s: (s.place.step, s.call.action, s.call.paths)):
        run = list(group)
        inner = run[1:-1]
        chance.shuffle(inner)
        telling += [run[0], *inner[:1], *run[1:][-1:]]
        rest += inner[1:]
    chance.shuffle(telling)
    chance.shuffle(rest)
    return sorted(telling, key=lambda stop: (-stop.place.step, stop.call.action == "write")) + rest
