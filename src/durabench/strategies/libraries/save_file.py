"""The adapter for safetensors: its own ``save_file`` or durabench's, and its ``load_file``."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save, save_file

from durabench.checkpoint.safetensors_writer import save_safetensors
from durabench.checkpoint.writer import last_receipt
from durabench.records.errors import BadInputError
from durabench.snippets.one_line_fixes import one_line
from durabench.strategies.contract import DURABLE_CALLS, Layout, State, StrategySpec


class SaveFile:
    """Saves every step to the same file with ``save_file``."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "model.safetensors"

    def save(self, state: State, step: int) -> None:
        save_file(state, self._path)

    def load(self) -> State | None:
        return load_file(self._path) if self._path.exists() else None


class DurableSaveFile(SaveFile):
    """Saves with ``durabench.save_safetensors`` instead, and still loads with stock safetensors."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.phases_s: dict[str, float] = {}
        self.io_mode = "buffered"

    def save(self, state: State, step: int) -> None:
        save_safetensors(state, self._path)
        if receipt := last_receipt():
            self.phases_s, self.io_mode = dict(receipt.phases_s), receipt.io_mode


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


def spec(durable: bool = False) -> StrategySpec:
    adapter = DurableSaveFile if durable else SaveFile
    return StrategySpec(
        name="save-file+durable" if durable else "save-file",
        format="own",
        build=lambda directory, layout: adapter(directory),
        needs=DURABLE_CALLS if durable else frozenset({"rename"}),
        libraries=("safetensors", "torch"),
        check=check,
        stateless=True,
        source=one_line("save-file") if durable else "",
        fix="" if durable else one_line("save-file"),
    )
