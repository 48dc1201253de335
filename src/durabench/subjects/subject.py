"""What an engine crashes, and what it is asked for. Engines know nothing of tensors or strategies."""

import math
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from durabench.records.schema import Cell, Note, Outcome, Trial
from durabench.records.sizes import parse_duration
from durabench.records.verdicts import EngineName, Fault, Verdict

#: What a strategy prints before each save, and after each acknowledgement.
STEP_LINE = re.compile(rb"^(begin|ack) ([0-9]+)\r?$", re.MULTILINE)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    acked_step: int | None = None
    loaded_step: int | None = None
    detail: str = ""


class Subject(Protocol):
    """A strategy saving a bank, or any program under audit.

    All that a subject tells of its progress is the bytes that it writes to one descriptor: its
    *output*. An engine keeps the order of that output against the writes to the directory.
    """

    #: The longest that ``run`` may go without a sign of life.
    @property
    def timeout_s(self) -> float: ...

    def prepare(self, directory: Path) -> None:
        """Leaves the starting state in the empty ``directory``. The engine flushes it afterwards.

        Called in the engine's process; raises ``ChildError`` if the subject's own code fails.
        """

    def run(self, directory: Path, output: int) -> None:
        """Does the work to be crashed. Called in a child that the engine has forked."""

    def claim(self, output: bytes) -> object:
        """What this much output promises. Equal files under equal claims get equal verdicts."""

    def judge(self, directory: Path, output: bytes) -> Judgement:
        """The verdict on a crash state, given all the output before the fault.

        Called in the engine's process, and bounded in time. It writes to ``directory``, which must be
        at the same path as during ``run``: checkpoints may hold absolute paths.
        """


@dataclass(frozen=True)
class Budget:
    """How far one search (a subject, a fault and a filesystem) may go. ``None`` sets no limit."""

    states: int | None = None
    seconds: float | None = None
    #: The user chose none of this, so an engine may stop once it has tried its usual states.
    by_default: bool = False

    @classmethod
    def chosen(cls, states: int | None, duration: str) -> "Budget":
        """A duration of zero asks for every state."""
        return cls(states, parse_duration(duration) or math.inf)


@dataclass(frozen=True)
class Search:
    """One subject to put through one fault."""

    subject: Subject
    #: The columns that every record of this search carries.
    cell: Cell
    #: An empty folder of our own on the target, which the caller removes.
    scratch: Path
    seed: int = 0
    budget: Budget = Budget()
    #: Where to keep what a replay needs, made on first use. ``None`` keeps nothing.
    recordings: Path | None = None
    #: Unique within the result file, and safe as a file name: the stem of trial ids and recordings.
    name: str = "1"
    #: Told the number of states judged so far, and of those planned.
    progress: Callable[[int, int], None] = lambda done, planned: None

    def outcome(
        self, fault: Fault, engine: EngineName, judgement: Judgement, **more: Any
    ) -> Outcome:
        return Outcome(
            **self.cell.model_dump(), fault=fault, engine=engine, **vars(judgement), **more
        )


#: What an engine yields. Close it when stopping early: it holds processes and mounts.
Findings = Generator[Outcome | Trial | Note, None, None]


@dataclass(frozen=True)
class Rebuilt:
    """A crash state made again from its recording, by an engine's ``replay.rebuilt``."""

    directory: Path
    #: What had happened before the fault and what the fault then did, a line each.
    operations: list[str]
