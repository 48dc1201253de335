"""Prepares a process to use one of the optional libraries."""

import gc
import importlib
import os
from collections.abc import Sequence
from contextlib import suppress

from durabench.records.errors import BadInputError

#: The modules that torch imports only when it first makes an optimizer, saves or loads.
_LAZY_IN_TORCH = ("torch._dynamo", "torch.profiler._cupti_monitor", "torch.utils.serialization")
_LAUNCHER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"),
)


def require(extra: str, modules: Sequence[str], lazy: Sequence[str] = ()) -> None:
    """Import a library in the harness, so that every forked child starts with it loaded.

    ``lazy`` names modules that the library would import on first use, which would be anew in each
    child.
    """
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            cause = " ".join(str(error).split())[:200].rstrip(".")
            raise BadInputError(
                f"The strategy {extra} cannot import {module} ({cause}). "
                f"In durabench's checkout, run: pip install '.[{extra}]'"
            ) from None
    for module in (*_LAZY_IN_TORCH, *lazy):
        # These imports only save time, and another release may have moved the modules.
        with suppress(ImportError):
            importlib.import_module(module)
    # Otherwise a garbage collection in a child would touch, and so copy, every page of these
    # libraries' objects.
    gc.freeze()


def forget_launcher() -> None:
    """Remove the variables that torchrun or MPI set.

    A library that saw them would wait on the network for other ranks, which never come.
    """
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
