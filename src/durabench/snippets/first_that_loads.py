# The numbered recipes include this file as text, and the libraries' adapters import it.
import errno
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

Loaded = TypeVar("Loaded")
DAMAGE = (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EINVAL)  # Cut files give EINVAL.


def first_that_loads(paths: Iterable[Path], read: Callable[[Path], Loaded]) -> Loaded | None:
    """Return None only if there are no paths. If none loads, raise the first one's error.

    Only damage is passed over. If the storage fails, the newest checkpoint may well be whole.
    """
    errors = []
    for path in paths:
        # A reader can mistake a failed read for damage, so it gets a second try.
        for _ in range(2):
            try:
                return read(path)
            except Exception as error:
                if storage_failed(error):
                    raise
                # The failed calls' variables would keep half-loaded tensors in memory.
                traceback.clear_frames(error.__traceback__)
                errors.append(error)
            read_every_byte(path)
    if errors:
        raise errors[0]
    return None


def storage_failed(error: BaseException | None) -> bool:
    while error and not (isinstance(error, OSError) and error.errno not in DAMAGE):
        error = error.__cause__ or error.__context__
    return error is not None


def read_every_byte(path: Path) -> None:
    """Raise the error of a storage that is still failing."""
    if path.is_dir():
        for inner in path.iterdir():
            read_every_byte(inner)
    elif path.exists():
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
