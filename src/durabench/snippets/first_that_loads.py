# The numbered recipes include this file as text, and the libraries' adapters import it.
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

Loaded = TypeVar("Loaded")


def first_that_loads(paths: Iterable[Path], read: Callable[[Path], Loaded]) -> Loaded | None:
    """Return None only if there are no paths. If none loads, raise the first one's error."""
    errors = []
    for path in paths:
        try:
            return read(path)
        except Exception as error:
            # The failed calls' variables would keep half-loaded tensors in memory.
            traceback.clear_frames(error.__traceback__)
            errors.append(error)
    if errors:
        raise errors[0]
    return None
