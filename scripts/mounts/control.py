"""The control of the table: a saver that must lose data under every fault, on every mount."""

import threading
from contextlib import suppress
from pathlib import Path

import torch

#: It is shorter than a dropped link's outage, and far longer than a small save takes.
_PATIENCE_S = 0.8


class Careless:
    """It deletes the old checkpoint first, ignores errors, and does not wait long for a slow mount."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "checkpoint.pt"

    def save(self, state: dict[str, torch.Tensor], step: int) -> None:
        writer = threading.Thread(target=self._replace, args=(state,), daemon=True)
        writer.start()
        writer.join(_PATIENCE_S)

    def load(self) -> object:
        return torch.load(self.path) if self.path.exists() else None

    def _replace(self, state: dict[str, torch.Tensor]) -> None:
        with suppress(OSError, RuntimeError):
            self.path.unlink(missing_ok=True)
            with self.path.open("wb") as file:
                torch.save(state, file)
