"""The log of ``plug write``, which the user keeps on another machine.

It has a heading, then ``begin N`` and ``ack N`` lines. If the writer lived to see its own end, a last
line says how it ended.
"""

import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from durabench.records.errors import BadInputError
from durabench.records.schema import Count

VERSION = 1

# A terminal in between may put a prompt before a line, and a carriage return after it.
_HEADING = re.compile(rb"durabench plug ([0-9]{1,9}) (\{.*\})\s*$")
_STEP = re.compile(rb"(begin|ack) ([0-9]{1,8})\s*")
_LONGEST_LINE_BYTES = 1 << 16


class Origin(BaseModel):
    """Where the writer ran, so that a check can tell whether that has gone down since."""

    #: The kernel draws a new one at each boot.
    boot_id: str
    #: A hash of the host's name.
    host: str
    filesystem: str
    directory_inode: int
    folder_inode: int


class Heading(BaseModel):
    """The first line: all that it takes to find the folder and to make the same tensors again."""

    folder: str = Field(pattern=r"^durabench-plug-[0-9a-f]{8}$")
    strategy: str
    format: str
    shape: str
    size_bytes: Count
    seed: Count
    #: The first release did not write this.
    origin: Origin | None = None

    def line(self) -> bytes:
        return f"durabench plug {VERSION} {self.model_dump_json()}\n".encode()


class Ending(StrEnum):
    """How the writer ended, if it was not by a cut of its own machine's power."""

    #: It made all the saves of ``--steps``.
    FINISHED = "finished"
    #: It got a signal, as at a shutdown, or nobody read its log any more.
    STOPPED = "stopped"
    #: A save failed, though the storage still worked.
    FAILED = "failed"
    #: A save failed, and the storage no longer worked.
    STORAGE_DOWN = "storage-down"

    def line(self) -> bytes:
        return f"end {self}\n".encode()


@dataclass(frozen=True)
class Log:
    """What a log says about its last run."""

    heading: Heading | None = None
    begun_step: int = 0
    acked_step: int | None = None
    ending: Ending | None = None


def read_log(path: Path) -> Log:
    """Read the last run in the file. A line that was cut short can only understate a step."""
    endings = {ending.line().strip(): ending for ending in Ending}
    heading, ending, steps = None, None, dict[bytes, int]()
    try:
        with path.open("rb") as file:
            while line := file.readline(_LONGEST_LINE_BYTES):
                if found := _HEADING.search(line):
                    heading, ending, steps = _heading(path, found), None, {}
                elif found := _STEP.fullmatch(line):
                    steps[found[1]] = max(steps.get(found[1], 0), int(found[2]))
                ending = endings.get(line.strip(), ending)
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if steps and not heading:
        raise BadInputError(
            f"{path} lacks the first line that plug write printed. Give --log all of its output."
        )
    return Log(heading, max(steps.values(), default=0), steps.get(b"ack"), ending)


def _heading(path: Path, found: re.Match[bytes]) -> Heading:
    if int(found[1]) > VERSION:
        raise BadInputError(f"{path} is from a later durabench. Upgrade durabench.")
    try:
        return Heading.model_validate_json(found[2])
    except ValidationError:
        raise BadInputError(
            f"The first line of {path} is damaged. Give --log the output of plug write, unchanged."
        ) from None
