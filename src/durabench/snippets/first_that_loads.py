# The numbered recipes include this file as text, and the libraries' adapters import it.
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
            # The traceback would keep half-loaded tensors in memory during the next attempt.
            errors.append(error.with_traceback(None))
    if errors:
        raise errors[0]
    return None
