"""The role of an engine, which makes faults happen and hands out the crash states that they leave.

An engine gives no verdicts, keeps to no budget and writes no records. ``search`` does all of that, in
the same way for every engine.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from durabench.engines.budget import Share
from durabench.engines.costs import Cost, Pace
from durabench.records.errors import UntestableError
from durabench.records.schema import Event, Outcome
from durabench.records.verdicts import EngineName, Fault
from durabench.storage.storage import Storage
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import Subject

T = TypeVar("T")


@dataclass(frozen=True)
class PlannedState:
    """A crash state that has not been made yet."""

    #: Makes the state, which lasts until the block ends.
    open: Callable[[], AbstractContextManager[CrashState]]
    #: The required states make up the search's bound. A pass needs them all.
    required: bool
    #: Returns simpler crash states to try if this one fails, the simplest first. They lose less, or
    #: come earlier in the run. Each may have simpler states of its own.
    smaller: Callable[[], Iterable["PlannedState"]] = tuple


@dataclass
class Recording:
    """One run of the writer, and the crash states that it could leave."""

    #: The required states come first, and in each group the likeliest to fail do.
    states: Iterable[PlannedState]
    #: How many states there are, and how many of those are required. An engine may correct both while
    #: it hands the states out, as it may add to the events.
    planned: int
    required: int
    events: list[Event] = field(default_factory=list)
    #: It ends the id of the trial, and tells one search's recordings apart.
    name: str = ""
    #: What else the engine did during the run, such as forcing journal commits.
    schedule: str = ""
    share: Share = field(default_factory=Share)
    #: The size of the one stored copy from which all of its states can be rebuilt. It is ``None`` if
    #: each state must be stored by itself.
    shared_copy_bytes: int | None = None
    #: Which states are required, as a phrase that a user can read.
    bound: str = ""
    #: How many states were left out of ``planned``, because each is the same as one in it.
    same: int = 0
    #: A *lane* is a forked process that opens and judges states while other lanes do the same. Each
    #: enters this block with its own number, and gets a place of its own until the block ends. It is
    #: ``None`` if the states must be opened one by one, in the process that made the recording. That
    #: process opens some states in any case, outside this block and only while no lane runs.
    lane: Callable[[int], AbstractContextManager[object]] | None = None

    @classmethod
    def of(cls, states: list[PlannedState], events: list[Event]) -> "Recording":
        required_first = sorted(states, key=lambda state: not state.required)
        return cls(required_first, len(states), sum(state.required for state in states), events)


@dataclass(frozen=True)
class Rebuilt:
    """A crash state that was made again from its recording."""

    directory: Path
    #: What had happened before the fault and what the fault then did, a line each.
    operations: list[str]


#: Goes through an engine's recordings, and yields what it finds.
Examine = Callable[[Iterator[Recording]], Iterator[T]]


class Engine(Protocol):
    """One way to make faults happen. A new one is a package here, and a row in ``table.py``."""

    name: EngineName
    faults: tuple[Fault, ...]
    #: What it shows, for ``durabench doctor``.
    summary: str

    def obstacle(self, storage: Storage, size_bytes: int) -> UntestableError | None:
        """Return why it cannot test saves of this size on this storage, if it cannot."""

    def cost(self, fault: Fault, pace: Pace) -> Cost:
        """Estimate a search of a subject that runs at this pace."""

    def record(
        self, subject: Subject, fault: Fault, storage: Storage, seed: int, examine: Examine[T]
    ) -> Generator[T, None, None]:
        """Run the writer, pass the recordings to ``examine``, and yield whatever that yields.

        The engine calls ``examine`` because only it knows in which process its states can be opened.
        A recording is made only when it is asked for, so that its time counts against the budget, and
        it lasts until the next one is. ``UntestableError`` says that the engine cannot go on, and
        ``ChildError`` that the writer failed before any fault.
        """

    def rebuild(
        self, outcome: Outcome, recordings: Path, scratch: Path
    ) -> AbstractContextManager[Rebuilt]:
        """Make a kept state again under ``scratch``, running none of the subject's code."""


def obstacle_from(check: Callable[[], object]) -> UntestableError | None:
    """Return the error that ``check`` raises, if any, as the answer to ``Engine.obstacle``."""
    try:
        check()
    except UntestableError as error:
        return error
    return None
