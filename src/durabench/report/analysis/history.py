"""Follows one file back through a trial's calls, across its own renames and those of its folders."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from durabench.records.schema import Action, Event
from durabench.report.analysis.unflushed import within


class Touch(NamedTuple):
    """A call that touched a file, or renamed a folder around it."""

    event: Event
    #: The call's place among the events.
    place: int
    #: The file's path just after the call.
    path: str

    @property
    def of_a_folder(self) -> bool:
        return self.event.paths[-1] != self.path


def history(path: str, events: Sequence[Event]) -> Iterator[Touch]:
    """Yield the calls on the file that has ``path`` once the events are over, the latest first."""
    for place in reversed(range(len(events))):
        event = events[place]
        if event.kind != "call" or not event.paths or event.action == "read":
            continue
        new = event.paths[-1]
        moves = event.action in ("rename", "link") and within(path, new)
        if moves or new == path:
            yield Touch(event, place, path)
        if moves:
            path = event.paths[0] + path[len(new) :]


def last_touch(path: str, events: Sequence[Event], *actions: Action) -> Touch | None:
    """Return the last call of these kinds on the file itself."""
    touches = (touch for touch in history(path, events) if not touch.of_a_folder)
    return next((touch for touch in touches if touch.event.action in actions), None)
