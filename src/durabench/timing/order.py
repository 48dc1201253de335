"""The order of a run's measurements."""

import random
from collections.abc import Sequence
from typing import TypeVar

_T = TypeVar("_T")


def interleaved(cells: Sequence[_T], rounds: int, seed: int) -> list[tuple[int, _T]]:
    """Return each round's number with each cell, in an order that is shuffled for every round.

    Then a spell in which the storage is slow affects all cells alike.
    """
    chance = random.Random(seed)
    return [(n, cell) for n in range(1, rounds + 1) for cell in chance.sample(cells, len(cells))]


def shuffled(cells: Sequence[_T], round_number: int, seed: int) -> list[_T]:
    """Return the order of a round whose cells were not known beforehand."""
    return random.Random(f"{seed} {round_number}").sample(cells, len(cells))
