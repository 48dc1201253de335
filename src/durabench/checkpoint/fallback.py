"""Falls back to an older checkpoint when the newest is damaged, and always warns when it does."""

import errno
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from durabench.checkpoint.errors import DamagedCheckpointError, NotACheckpointError

_Candidate = TypeVar("_Candidate")
_Loaded = TypeVar("_Loaded")
#: The errors that mean a file is missing or damaged. EBADMSG and EUCLEAN come from a filesystem's
#: own consistency checks.
_RUINED = {errno.ENOENT, errno.EIO, errno.EBADMSG, getattr(errno, "EUCLEAN", errno.EIO)}


def is_ruin(error: BaseException) -> bool:
    """Return whether the error says that a file is missing, damaged, overwritten or unreadable."""
    if isinstance(error, OSError):
        return error.errno in _RUINED
    return isinstance(error, DamagedCheckpointError | NotACheckpointError)


def _tried_twice(load: Callable[[_Candidate], _Loaded], candidate: _Candidate) -> _Loaded:
    """One I/O error may pass, and says nothing about the file. A second one means a bad block."""
    try:
        return load(candidate)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    return load(candidate)


def first_whole(
    candidates: Iterable[_Candidate],
    load: Callable[[_Candidate], _Loaded],
    troubles: list[str],
) -> tuple[_Candidate, _Loaded] | None:
    """Return the first candidate that loads, and what it loaded, or ``None`` if none does.

    For each missing or damaged candidate, a sentence is added to ``troubles``. Any other failure,
    such as a lack of memory or permission, does not mean that the file is bad. It is raised,
    because resuming from an older checkpoint would throw good work away.
    """
    for candidate in candidates:
        try:
            return candidate, _tried_twice(load, candidate)
        except (DamagedCheckpointError, NotACheckpointError) as error:
            troubles.append(str(error))
        except OSError as error:
            if not is_ruin(error):
                raise
            troubles.append(f"{error.filename or candidate} cannot be read: {error.strerror}.")
    return None


def warn_of_fallback(troubles: Sequence[str], chosen: object) -> None:
    if troubles:
        warnings.warn(f"{' '.join(troubles)} Resuming from {chosen}.", stacklevel=3)


def none_whole(place: Path, troubles: Sequence[str]) -> DamagedCheckpointError:
    """Return the error for a place that has held checkpoints, none of which loads."""
    return DamagedCheckpointError(
        f"{place} has held checkpoints, and none can be restored. {' '.join(troubles)} "
        "Bring back a copy, or move these files away to start afresh."
    )
