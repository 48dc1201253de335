"""Where a save goes. An output opens a file for the save, and makes it durable afterwards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from durabench.checkpoint.files import StrPath, absolute
from durabench.checkpoint.io import in_place
from durabench.checkpoint.io.disk import DiskFile
from durabench.checkpoint.io.replace import Placing, replacing

#: It is given a dict for the seconds of its phases.
Output = Callable[[dict[str, float]], AbstractContextManager[DiskFile]]

USUAL_PLACING: Placing = partial(replacing, without_rename=in_place.creating)


def at_path(path: StrPath, placing: Placing = USUAL_PLACING) -> Output:
    """Return the output that replaces a file. The path is checked and made absolute at once."""
    final = absolute(path)

    @contextmanager
    def output(phases_s: dict[str, float]) -> Iterator[DiskFile]:
        with placing(final, phases_s) as sibling:
            yield DiskFile(sibling.fileno())

    return output
