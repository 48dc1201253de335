"""Saves as Caffe2 does: each node writes its minidb under the final name, and nothing is flushed.

Nothing records that every node finished, so it resumes from the highest epoch that has a file. The
original keeps every epoch. This strategy keeps two, like ``snapshot``, so that a long run fits on the disk.
"""

from pathlib import Path

from durabench.snippets.snippet import KEPT
from durabench.strategies import minidb_file
from durabench.strategies.contract import Layout, State, StrategySpec

_NODES = 2


class _OriginalSnapshots:
    """The strategy ``snapshot-original``."""

    io_mode = "buffered"

    def __init__(self, directory: Path, layout: Layout) -> None:
        self._directory = directory
        names = list(layout)
        #: The names of each node's tensors. A node that would get none does not exist.
        self._nodes = {f"node{n}": names[n::_NODES] for n in range(min(_NODES, len(names)))}

    def save(self, state: State, step: int) -> None:
        for node, names in self._nodes.items():
            with self._path(node, step).open("wb") as file:
                minidb_file.write_tensors({name: state[name] for name in names}, file)
        for old in self._epochs()[:-KEPT]:
            for node in self._nodes:
                self._path(node, old).unlink(missing_ok=True)

    def load(self) -> State | None:
        if not (epochs := self._epochs()):
            return None
        parts = (minidb_file.read_tensors(self._path(node, epochs[-1])) for node in self._nodes)
        return {name: tensor for part in parts for name, tensor in part.items()}

    def _path(self, node: str, epoch: int) -> Path:
        return self._directory / f"{node}.{epoch:06d}"

    def _epochs(self) -> list[int]:
        return sorted({int(path.suffix[1:]) for path in self._directory.glob("node*")})


def spec() -> StrategySpec:
    return StrategySpec(
        "snapshot-original",
        "minidb",
        _OriginalSnapshots,
        keeps=KEPT,
        libraries=("protobuf",),
        check=minidb_file.check_layout,
    )
