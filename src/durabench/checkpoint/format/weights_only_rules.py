"""Decides whether a load may run a file's code, by the same rules as ``torch.load``.

Two environment variables can overrule the caller. Releases of torch differ in which values they
take for "yes", so when one is set, torch is given a tiny file to see what it does.
"""

import io
import os
import pickle

import torch

_FORCE_ON = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_FORCE_OFF = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


class _Probe:
    """A harmless class that ``weights_only`` refuses, since no user has it among the allowed ones."""


def resolve_with_module(asked: bool | None, pickle_module: object) -> bool:
    """Work like ``resolve`` for a caller who may have named a module, which runs any code."""
    if pickle_module is None:
        return resolve(asked)
    if not hasattr(pickle_module, "Unpickler"):
        raise TypeError(
            f"pickle_module must be a module with an Unpickler, not {pickle_module!r}. "
            "Give weights_only by its name."
        )
    if resolve(bool(asked)):
        raise RuntimeError(f"A pickle_module cannot be used with weights_only. {way_out()}")
    return False


def resolve(asked: bool | None) -> bool:
    """Return the ``weights_only`` that holds, given the caller's and the environment's.

    One variable turns it on whatever the caller asked. The other turns it off, but only for a
    caller that did not ask. If both are set, torch raises ``RuntimeError``.
    """
    if _FORCE_ON not in os.environ and _FORCE_OFF not in os.environ:
        return asked is None or bool(asked)
    file = io.BytesIO()
    torch.save(_Probe, file)
    file.seek(0)
    try:
        torch.load(file, weights_only=asked, mmap=False)
    except pickle.UnpicklingError:
        return True
    return False


def way_out() -> str:
    """Return a sentence that says how to load a file that ``weights_only`` refuses."""
    unset = f"unset {_FORCE_ON} and " if resolve(asked=False) else ""
    return f"If you trust whoever made the file, {unset}load it with weights_only=False."
