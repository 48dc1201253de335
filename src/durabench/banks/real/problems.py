"""Words the errors and notes about a real checkpoint."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.records.sizes import MIB, size_argument

WAY_OUT = "Give a .pt or .safetensors file, a shard index, or the folder of one checkpoint."
_MOST_NAMED = 6
_MOST_CHARACTERS = 200


class OtherFormatError(BadInputError):
    """The file may be healthy, but it is in a format that is not read here, such as GGUF."""


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_NAMED} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(every[:_MOST_NAMED]) + more


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in the block into an error that names the file and the cause.

    A reader that knows the cause raises ``BadInputError`` with a clause that starts with "it".
    """
    way_out = WAY_OUT
    try:
        yield
    except OtherFormatError as error:
        cause = str(error)
        if (size_bytes := path.stat().st_size) >= MIB:
            way_out += f" To time a bank of its size, give --size {size_argument(size_bytes)}."
    except BadInputError as error:
        cause = str(error)
    except FileNotFoundError:
        cause = "it is a broken link" if path.is_symlink() else "it does not exist"
    except OSError as error:
        cause = error.strerror or str(error)
    except (EOFError, pickle.UnpicklingError) as error:
        cause = f"it is cut short or damaged ({str(error)[:_MOST_CHARACTERS]})"
    except Exception as error:
        # Damaged bytes can put any value in any place, so any error can come of them.
        detail = f"{type(error).__name__}: {str(error)[:_MOST_CHARACTERS]}"
        cause = f"it is damaged, or laid out in an unknown way ({detail})"
    else:
        return
    raise BadInputError(f"Cannot read tensors from {path}: {cause}. {way_out}")
