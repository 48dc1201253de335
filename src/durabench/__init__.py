"""Time checkpoint saves, crash them, and see what comes back."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from durabench import blobs as blobs
    from durabench import snapshot as snapshot
    from durabench.checkpoint.background import BackgroundSaver as BackgroundSaver
    from durabench.checkpoint.errors import DamagedCheckpointError as DamagedCheckpointError
    from durabench.checkpoint.model_loader import FileModelLoader as FileModelLoader
    from durabench.checkpoint.model_loader import FileModelStorage as FileModelStorage
    from durabench.checkpoint.publishing import publish as publish
    from durabench.checkpoint.reader import load as load
    from durabench.checkpoint.safetensors_writer import save_safetensors as save_safetensors
    from durabench.checkpoint.saver import Saver as Saver
    from durabench.checkpoint.writer import save as save

#: The module of each public name. Modules are imported on first use, since torch takes seconds to
#: import.
_EXPORTS = {
    "BackgroundSaver": "durabench.checkpoint.background",
    "DamagedCheckpointError": "durabench.checkpoint.errors",
    "FileModelLoader": "durabench.checkpoint.model_loader",
    "FileModelStorage": "durabench.checkpoint.model_loader",
    "Saver": "durabench.checkpoint.saver",
    "blobs": "durabench.blobs",
    "load": "durabench.checkpoint.reader",
    "publish": "durabench.checkpoint.publishing",
    "save": "durabench.checkpoint.writer",
    "save_safetensors": "durabench.checkpoint.safetensors_writer",
    "snapshot": "durabench.snapshot",
}

# Type checkers must not see ``__getattr__``, or they would accept any misspelt name.
if not TYPE_CHECKING:
    __all__ = sorted(_EXPORTS)

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(_EXPORTS[name])
        is_module = module.__name__ == f"{__name__}.{name}"
        globals()[name] = module if is_module else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_EXPORTS})
