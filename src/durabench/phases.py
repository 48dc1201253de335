"""The phases of a save, and the timer that measures them.

The checkpoint library, the strategies and the report all take these names from here, so this module
imports nothing from durabench.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum


class Phase(StrEnum):
    """A part of a save, in the order in which the parts happen. Result files store the values."""

    #: Waiting for an earlier background save to give up its snapshot memory.
    QUEUE = "queue"
    #: Copying the tensors, so that training can go on during the save.
    SNAPSHOT = "snapshot"
    #: Pickling everything but the tensors' contents. A recipe does this as part of its write.
    SERIALIZE = "serialize"
    WRITE = "write"
    FILE_FLUSH = "file_flush"
    RENAME = "rename"
    DIRECTORY_FLUSH = "directory_flush"
    #: Deleting old checkpoints.
    DELETE = "delete"


#: What the first release called two of the phases, in the library and in stored results.
FORMER_NAMES = {"fsync": Phase.FILE_FLUSH.value, "dirsync": Phase.DIRECTORY_FLUSH.value}


@contextmanager
def timed(phases_s: dict[str, float], phase: Phase) -> Iterator[None]:
    """Add the block's duration to ``phases_s[phase]``. This also works as a decorator.

    Time that another phase measures inside the block is left out, so no moment counts twice.
    """
    started_s, counted_s = time.perf_counter(), sum(phases_s.values())
    yield
    inner_s = sum(phases_s.values()) - counted_s
    own_s = max(time.perf_counter() - started_s - inner_s, 0)
    phases_s[phase.value] = phases_s.get(phase, 0) + own_s
