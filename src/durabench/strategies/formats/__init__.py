"""The file formats of the recipes. A new one is a module here and a row in ``FORMATS``.

A format writes into a file that the recipe has opened, so it can neither rename nor flush.
"""

import importlib
from pathlib import Path
from typing import BinaryIO, Protocol, cast

from durabench.strategies.contract import Layout, State

FORMATS = {
    "torch": "torch_zip",
    "safetensors": "safetensors_file",
    "numpy": "numpy_npz",
    "minidb": "minidb_file",
}


class Format(Protocol):
    SUFFIX: str
    LOADER_VERIFIES: bool

    def check(self, layout: Layout) -> None:
        """Raises ``BadInputError`` for tensors that it cannot hold."""

    def write(self, state: State, file: BinaryIO) -> None: ...

    def read(self, path: Path) -> State: ...


def load_format(name: str) -> Format:
    return cast(Format, importlib.import_module(f"{__name__}.{FORMATS[name]}"))
