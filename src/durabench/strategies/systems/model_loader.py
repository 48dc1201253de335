"""``durabench.FileModelLoader``: a copy first, and the callback once the file is durable.

A ``ttl`` deletes the newest file too, in the end, which no job that means to resume would choose. So
files are kept, and the callback deletes the older ones.
"""

from concurrent.futures import Future
from pathlib import Path

from durabench.checkpoint.model_loader import FileModelLoader, FileModelStorage
from durabench.strategies.contract import State, StrategySpec
from durabench.strategies.systems.common import DURABLE_CALLS, KEPT


class _Model:
    def __init__(self) -> None:
        self.state: State = {}

    def state_dict(self) -> State:
        return self.state


class _Strategy:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._model = _Model()
        self._loader = FileModelLoader(self._model, directory, ttl=None)
        self._loader.start()

    def save(self, state: State, step: int) -> Future[FileModelStorage]:
        self._model.state = state
        return self._loader.save(self._delete_old)

    def load(self) -> State | None:
        storage = self._loader.latest()
        return self._loader.load(storage) if storage else None

    def _delete_old(self, storage: FileModelStorage) -> None:
        for path in sorted(self._directory.glob("model_*"))[:-KEPT]:
            path.unlink()


def spec() -> StrategySpec:
    return StrategySpec(
        "model-loader",
        "torch",
        lambda directory, layout: _Strategy(directory),
        keeps=KEPT,
        copies=1,
        needs=DURABLE_CALLS,
        libraries=("torch", "zlib-ng"),
        proven=True,
        loader_verifies=True,
    )
