"""What an engine crashes. Engines know nothing of tensors or strategies."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from durabench.records.errors import BadInputError
from durabench.subjects.judgement import Judgement

#: What a strategy prints before each save, and after each acknowledgement.
STEP_LINE = re.compile(rb"^(begin|ack) ([0-9]+)\r?$", re.MULTILINE)


@dataclass(frozen=True)
class Progress:
    """How far a writer has come. Step 0 is the starting state, which is acknowledged from the outset."""

    begun_step: int = 0
    acked_step: int = 0
    #: The rank that each of its processes has, where it has several.
    ranks_by_process: Mapping[int, int] = field(default_factory=dict, compare=False)
    #: How many saves have begun, and how many of them were acknowledged or failed. They tell saves
    #: apart where steps cannot, since a step may be saved twice.
    saves_begun: int = field(default=0, compare=False)
    saves_acked: int = field(default=0, compare=False)
    saves_failed: int = field(default=0, compare=False)
    #: It is false during saves that only lead up to the ones under test. No fault is planned there.
    in_focus: bool = field(default=True, compare=False)
    #: A program announces no steps. Any of its lines may be an acknowledgement, so it counts its output.
    has_steps: bool = field(default=True, compare=False)
    printed_bytes: int = field(default=0, compare=False)

    @classmethod
    def of(cls, output: bytes | bytearray) -> "Progress":
        """Read the ``begin N``, ``ack N``, ``failed N`` and ``rank R PID`` lines of a writer's output."""
        lines = STEP_LINE.findall(output)
        last = {bytes(word): int(step) for word, step in lines}
        begun = sum(word == b"begin" for word, _ in lines)
        failed = len(re.findall(rb"^failed [0-9]+\r?$", output, re.MULTILINE))
        ranks = re.findall(rb"^rank ([0-9]+) ([0-9]+)\r?$", output, re.MULTILINE)
        by_process = {int(pid): int(rank) for rank, pid in ranks}
        return cls(
            last.get(b"begin", 0),
            last.get(b"ack", 0),
            by_process,
            begun,
            len(lines) - begun,
            failed,
        )


class StillRunningError(BadInputError):
    """A subject's ``run`` has passed a time limit that it keeps itself."""


class Subject(Protocol):
    """A writer to crash and a way to check what it left: a strategy, or any program under audit.

    A subject tells of its progress only through its *output*, the bytes that it writes to one
    descriptor. An engine keeps the order of that output against the writes to the directory.
    """

    @property
    def timeout_s(self) -> float:
        """The longest that ``run`` may go without a sign of life."""

    @property
    def size_bytes(self) -> int:
        """About how much one save writes."""

    @property
    def room_bytes(self) -> int:
        """The most disk that the directory needs during a run."""

    def prepare(self, directory: Path) -> None:
        """Leave the starting state in the empty ``directory``. The engine flushes it afterwards.

        It is called in the engine's process, and raises ``ChildError`` if the subject's own code fails.
        """

    def run(self, directory: Path, output: int) -> None:
        """Do the work that is to be crashed. It is called in a child that the engine has forked."""

    def progress(self, output: bytes) -> Progress:
        """Return how far a writer that has printed ``output`` has come."""

    def promised(self, output: bytes) -> object:
        """Return what ``output`` promises. Equal files under equal promises get equal verdicts."""

    def judge(self, directory: Path, output: bytes) -> Judgement:
        """Check the files that a fault left, given all the output before the fault.

        It is called in the engine's process, and is bounded in time. It may write to ``directory``,
        which must be at the same path as during ``run``, since checkpoints may hold absolute paths.
        """


@runtime_checkable
class WholeProgram(Subject, Protocol):
    """A subject that runs unchanged, and so does not announce where its saves begin."""

    @property
    def stall_limit_s(self) -> float:
        """How long a run may go without progress after an I/O error."""

    def without_lines(self) -> "WholeProgram":
        """Return the same program, but faster, since it does not tell which line it is running."""


def runs_alone(subject: Subject) -> bool:
    """Return whether the subject must have no lanes, which it says with a true ``one_lane``."""
    return bool(getattr(subject, "one_lane", False))
