"""Two example classes to copy from. To crash them, run this in their folder:

durabench crash --strategy own_strategy:Careful --strategy own_strategy:Hasty
"""

import os
from pathlib import Path

import torch


class Careful:
    """Flushes the file, renames it and flushes the directory, which is safe given a journal."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "model.pt"

    def save(self, state: dict[str, torch.Tensor], step: int) -> None:
        staged = self.path.with_suffix(".tmp")
        with staged.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(staged, self.path)
        self.flush_directory()

    def flush_directory(self) -> None:
        descriptor = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def load(self) -> dict[str, torch.Tensor] | None:
        return torch.load(self.path, weights_only=True) if self.path.exists() else None


class Hasty(Careful):
    """Survives any kill, but a power cut can undo its rename."""

    def flush_directory(self) -> None:
        pass
