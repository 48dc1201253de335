"""Decides whether a load may run a file's code, by the same rules as ``torch.load``."""

import os
import warnings

_FORCE_ON = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_FORCE_OFF = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


def resolve(asked: bool | None) -> bool:
    """Return the ``weights_only`` that holds, given the caller's and the environment's.

    One variable turns it on whatever the caller asked. The other turns it off, but only for a
    caller that did not ask.
    """
    if _is_set(_FORCE_ON) and _is_set(_FORCE_OFF):
        raise RuntimeError(f"{_FORCE_ON} and {_FORCE_OFF} are both set. Unset one of them.")
    if _is_set(_FORCE_ON):
        return True
    if asked is not None:
        return bool(asked)
    if _is_set(_FORCE_OFF):
        warnings.warn(f"{_FORCE_OFF} is set, so this load has weights_only=False.", stacklevel=3)
        return False
    return True


def way_out() -> str:
    """Return a sentence that says how to load a file that ``weights_only`` refuses."""
    unset = f"unset {_FORCE_ON} and " if _is_set(_FORCE_ON) else ""
    return f"If you trust whoever made the file, {unset}load it with weights_only=False."


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")
