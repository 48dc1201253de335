"""What every part of a running plan shares: where its records go, and who is watching."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from durabench.records.schema import Note, Outcome, Record
from durabench.records.verdicts import Verdict
from durabench.runs.plan import Plan
from durabench.system.processes.teams import Team


class Watcher(Protocol):
    def stage(self, title: str, tasks: int) -> None: ...

    def task(self, title: str) -> None:
        """The next task begins, so the one before it is done."""

    def states(self, done: int, planned: int) -> None: ...


class Unwatched:
    def stage(self, title: str, tasks: int) -> None:
        pass

    def task(self, title: str) -> None:
        pass

    def states(self, done: int, planned: int) -> None:
        pass


@dataclass
class Session:
    plan: Plan
    #: Returns the record as stored.
    store: Callable[[Record], Record]
    recordings: Path | None = None
    watcher: Watcher = field(default_factory=Unwatched)
    team: Team = field(default_factory=Team)
    #: The verdicts seen on each target.
    verdicts: dict[str, set[Verdict]] = field(default_factory=dict)
    _notes: set[Note] = field(default_factory=set)
    _searches: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))

    def record(self, record: Record) -> None:
        if isinstance(record, Note):
            if record in self._notes:
                return
            self._notes.add(record)
        if isinstance(record, Outcome):
            self.verdicts.setdefault(record.target, set()).add(record.verdict)
        self.store(record)

    def next_search_name(self) -> str:
        return f"s{next(self._searches)}"
