"""The log that the user keeps on another machine: a heading, then ``begin N`` and ``ack N`` lines."""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from durabench.records.errors import BadInputError
from durabench.records.schema import Count

VERSION = 1

# A terminal in between may put a prompt before a line, and a carriage return after it.
_HEADING = re.compile(rb"durabench plug ([0-9]{1,9}) (\{.*\})\s*$")
_STEP = re.compile(rb"(begin|ack) ([0-9]{1,8})\s*")


class Heading(BaseModel):
    """All that it takes to make the same tensors again."""

    folder: str = Field(pattern=r"^durabench-plug-[0-9a-f]{8}$")
    strategy: str
    format: str
    shape: str
    size_bytes: Count
    seed: Count

    def line(self) -> bytes:
        return f"durabench plug {VERSION} {self.model_dump_json()}\n".encode()


@dataclass(frozen=True)
class Log:
    heading: Heading | None = None
    begun_step: int = 0
    acked_step: int | None = None


def read_log(path: Path) -> Log:
    """The last run in the file. A line that was cut short can only understate a step."""
    heading, steps = None, {}
    try:
        with path.open("rb") as file:
            while line := file.readline(1 << 16):
                if found := _HEADING.search(line):
                    heading, steps = _heading(path, found), dict[bytes, int]()
                elif found := _STEP.fullmatch(line):
                    steps[found[1]] = max(steps.get(found[1], 0), int(found[2]))
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if steps and not heading:
        raise BadInputError(
            f"{path} lacks the first line that plug write printed. Give --log all of its output."
        )
    return Log(heading, max(steps.values(), default=0), steps.get(b"ack"))


def _heading(path: Path, found: re.Match[bytes]) -> Heading:
    if int(found[1]) > VERSION:
        raise BadInputError(f"{path} is from a later durabench. Upgrade durabench.")
    try:
        return Heading.model_validate_json(found[2])
    except ValidationError:
        raise BadInputError(
            f"The first line of {path} is damaged. Give --log the output of plug write, unchanged."
        ) from None
