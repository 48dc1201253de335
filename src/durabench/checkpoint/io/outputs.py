"""Where a save goes. An output opens a file for the save, and makes it durable afterwards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from durabench.checkpoint.files import StrPath, absolute, errors_naming
from durabench.checkpoint.io import file_objects, in_place
from durabench.checkpoint.io.disk import DiskFile
from durabench.checkpoint.io.file_objects import ObjectWriter
from durabench.checkpoint.io.replace import Placing, replacing
from durabench.checkpoint.io.stream import Sink

#: It is given a dict for the seconds of its phases.
Output = Callable[[dict[str, float]], AbstractContextManager[Sink]]

USUAL_PLACING: Placing = partial(replacing, without_rename=in_place.creating)


def at_path(path: StrPath, placing: Placing = USUAL_PLACING) -> Output:
    """Return the output that replaces a file. The path is checked and made absolute at once."""
    final = absolute(path)

    @contextmanager
    def output(phases_s: dict[str, float]) -> Iterator[DiskFile]:
        with placing(final, phases_s) as sibling:
            yield DiskFile(sibling.fileno())

    return output


def in_object(file: object) -> Callable[[dict[str, float]], AbstractContextManager[ObjectWriter]]:
    """Return the output that writes the caller's file object, and flushes what is behind it."""
    writer = ObjectWriter(file)

    @contextmanager
    def output(phases_s: dict[str, float]) -> Iterator[ObjectWriter]:
        with errors_naming(file_objects.name_of(file)):
            yield writer
            writer.make_durable(phases_s)

    return output
