"""``durabench.Saver``: the new file durable, the index durable, and only then the deletion."""

from pathlib import Path

from durabench.checkpoint.saver import Saver
from durabench.strategies.contract import State, StrategySpec
from durabench.strategies.systems.common import DURABLE_CALLS, KEPT


class _Strategy:
    def __init__(self, directory: Path) -> None:
        self._saver = Saver(directory, KEPT)

    def save(self, state: State, step: int) -> None:
        self._saver.save(state, step)

    def load(self) -> State | None:
        state: State | None = self._saver.restore()
        return state


def spec() -> StrategySpec:
    return StrategySpec(
        "saver",
        "torch",
        lambda directory, layout: _Strategy(directory),
        keeps=KEPT,
        needs=DURABLE_CALLS,
        libraries=("torch", "zlib-ng"),
        proven=True,
        loader_verifies=True,
    )
