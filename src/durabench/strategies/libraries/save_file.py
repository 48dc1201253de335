"""The adapter for safetensors: its own ``save_file`` and ``load_file``."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save, save_file

from durabench.records.errors import BadInputError
from durabench.strategies.contract import Layout, State, StrategySpec


class SaveFile:
    """Saves every step to the same file with ``save_file``."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "model.safetensors"

    def save(self, state: State, step: int) -> None:
        save_file(state, self._path)

    def load(self) -> State | None:
        return load_file(self._path) if self._path.exists() else None


def check(layout: Layout) -> None:
    """Refuse dtypes that safetensors cannot save. Each release adds some, so ask the installed one."""
    for dtype, name in {dtype: name for name, (dtype, _) in layout.items()}.items():
        try:
            save({"probe": torch.empty(1, dtype=dtype)})
        except Exception:
            raise BadInputError(
                f"safetensors cannot hold {name}, which is {dtype}. "
                "Choose a strategy that saves with torch, such as durable."
            ) from None


def spec() -> StrategySpec:
    return StrategySpec(
        name="save-file",
        format="own",
        build=lambda directory, layout: SaveFile(directory),
        needs=frozenset({"rename"}),
        libraries=("safetensors", "torch"),
        check=check,
        stateless=True,
    )
