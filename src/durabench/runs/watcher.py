"""The role of whoever shows a run's progress."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

_T = TypeVar("_T")


class Watcher:
    """It is told what a run is doing. This one shows nothing, and the command line's draws bars."""

    def stage(self, title: str, tasks: int) -> None:
        """A stage of so many tasks begins."""

    def task(self, title: str) -> None:
        """The next task begins, so the one before it is done."""

    def part(self, title: str) -> None:
        """The next part of the present task begins, such as one engine's search."""

    def states(self, done: int, planned: int, unit: str = "states") -> None:
        """The present part has come this far."""

    def expect(self, left_s: float) -> None:
        """The whole run should end this long from now."""

    def estimated(self, left_s: float, source: str) -> None:
        """A measurement has given a new estimate of all that is left to do."""

    def tick(self) -> None:
        """The run is still at work. A search calls this a few times a second."""

    def each(
        self, title: str, items: Sequence[_T], name: Callable[[_T], str] = str
    ) -> Iterator[_T]:
        """Yield the items as the tasks of one stage. With no items there is no stage."""
        if items:
            self.stage(title, len(items))
        for item in items:
            self.task(name(item))
            yield item
