"""Saves as DI-engine does: a worker writes the live tensors, flushes nothing, and hides any error.

Like the strategy ``model-loader``, it keeps the two newest files instead of using a ``ttl``.
"""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from durabench.snippets.snippet import KEPT
from durabench.strategies.contract import State, StrategySpec

_LONGEST_HEAD_START_S = 1.0


class _HeldBackSave(Future[None]):
    """The future of one save. The worker does not start until the caller waits for this future.

    The original hands its work to another process, and training changes the tensors meanwhile. A
    thread would sometimes finish a small file before that, so the verdict would depend on scheduling.
    """

    def __init__(self) -> None:
        super().__init__()
        self.awaited = threading.Event()

    def result(self, timeout: float | None = None) -> None:
        self.awaited.set()
        super().result(timeout)


class _OriginalModelLoader:
    """The strategy ``model-loader-original``."""

    io_mode = "buffered"

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._worker = ThreadPoolExecutor(1, "model-loader")

    def save(self, state: State, step: int) -> Future[None]:
        save = _HeldBackSave()
        self._worker.submit(self._work, state, step, save)
        return save

    def load(self) -> State | None:
        files = self._files()
        return torch.load(files[-1], weights_only=True) if files else None

    def _work(self, state: State, step: int, save: _HeldBackSave) -> None:
        save.awaited.wait(_LONGEST_HEAD_START_S)
        with suppress(Exception):
            with (self._directory / f"model_{step:09d}.pth.tar").open("wb") as file:
                torch.save(state, file)
            for path in self._files()[:-KEPT]:
                path.unlink()
        # The original hides every error, so the job goes on as if the step were saved.
        save.set_result(None)

    def _files(self) -> list[Path]:
        return sorted(self._directory.glob("model_*"))


def spec() -> StrategySpec:
    return StrategySpec(
        "model-loader-original",
        "torch",
        lambda directory, layout: _OriginalModelLoader(directory),
        keeps=KEPT,
        libraries=("torch",),
    )
