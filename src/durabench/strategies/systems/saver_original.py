"""Saves as genienlp does: delete the oldest file, write the new one, and rewrite the index in place.

It flushes nothing. It resumes from the index's ``latest``, and never falls back to an older file.
"""

import json
from pathlib import Path
from typing import Any

import torch

from durabench.snippets.snippet import KEPT
from durabench.strategies.contract import State, StrategySpec


class _OriginalSaver:
    """The strategy ``saver-original``."""

    io_mode = "buffered"

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._index_path = directory / "checkpoint.json"
        self._index: dict[str, Any] = {"all": [], "latest": None}
        if self._index_path.exists():
            self._index = json.loads(self._index_path.read_bytes())

    def save(self, state: State, step: int) -> None:
        name = f"iteration_{step}.pth"
        self._index = {"all": [*self._index["all"], name], "latest": name}
        if len(self._index["all"]) > KEPT:
            (self._directory / self._index["all"].pop(0)).unlink(missing_ok=True)
        with (self._directory / name).open("wb") as file:
            torch.save(state, file)
        self._index_path.write_text(json.dumps(self._index))

    def load(self) -> State | None:
        latest = self._index["latest"]
        return torch.load(self._directory / latest, weights_only=True) if latest else None


def spec() -> StrategySpec:
    return StrategySpec(
        "saver-original",
        "torch",
        lambda directory, layout: _OriginalSaver(directory),
        keeps=KEPT,
        # It deletes before it writes, so it needs no room beyond the files that it keeps.
        in_place=True,
        libraries=("torch",),
    )
