"""``durabench.snapshot``: two nodes share the bank, and a step counts once both files are durable."""

from pathlib import Path

from durabench.checkpoint.snapshot.managers import MultiNodeSnapshotManager
from durabench.strategies.contract import State, StrategySpec
from durabench.strategies.systems.common import DURABLE_CALLS, KEPT, by_node


class _Strategy:
    io_mode = "buffered"

    def __init__(self, directory: Path) -> None:
        self._manager = MultiNodeSnapshotManager(directory, "minidb", max_to_keep=KEPT)

    def save(self, state: State, step: int) -> None:
        self._manager.save(step, by_node(state))

    def load(self) -> State | None:
        found = self._manager.load_latest()
        return {k: v for state in found[1].values() for k, v in state.items()} if found else None


def spec() -> StrategySpec:
    return StrategySpec(
        "snapshot",
        "minidb",
        lambda directory, layout: _Strategy(directory),
        keeps=KEPT,
        needs=DURABLE_CALLS,
        libraries=("protobuf", "zlib-ng"),
        proven=True,
        loader_verifies=True,
    )
