"""Imports a script's frameworks once, in the process from which all of its runs are forked.

A first run shows which modules the script needs, including those that it imports late. Only known
frameworks are taken, since importing the user's own code could start the training itself.
"""

import importlib
import io
import sys
import warnings
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress

from durabench.system.processes import waits

_FRAMEWORKS = frozenset(
    {
        *("torch", "torchaudio", "torchdata", "torchmetrics", "torchvision", "durabench"),
        *("lightning", "lightning_fabric", "pytorch_lightning", "ignite", "timm"),
        *("accelerate", "datasets", "diffusers", "peft", "safetensors", "tokenizers"),
        *("transformers", "trl", "numpy", "pandas", "scipy", "sklearn", "sympy", "tensorboard"),
    }
)


def imported_frameworks() -> list[str]:
    """Return the modules of the frameworks in this process, less any of the script's own that hide one."""
    own_folder = sys.path[0]
    packages = {
        name
        for name in _FRAMEWORKS & sys.modules.keys()
        if not str(getattr(sys.modules[name], "__file__", "")).startswith(f"{own_folder}/{name}")
    }
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]


def import_frameworks(modules: Iterable[str]) -> None:
    """Import what can be. A run imports the rest itself, so a failure here only costs time."""
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        for name in modules:
            waits.tick()
            with suppress(Exception):
                importlib.import_module(name)
