"""The parts that a report is made of. They hold plain text, which each renderer escapes its own way."""

from dataclasses import dataclass
from typing import Literal

from durabench.records.verdicts import Verdict

#: Colour only repeats what the words say.
Tone = Literal["", "safe", "unsafe", "unknown"]


def tone_of(verdict: Verdict) -> Tone:
    """Return the tone of a single crash state. That of a whole cell is its ``Level``."""
    return "unsafe" if verdict.unsafe else "safe" if verdict.tested else "unknown"


@dataclass(frozen=True)
class Line:
    text: str
    #: Words in bold before the text.
    lead: str = ""
    tone: Tone = ""
    #: Small print: a method, a legend or a caveat.
    aside: bool = False


@dataclass(frozen=True)
class Bullets:
    items: list[Line]


@dataclass(frozen=True)
class Code:
    text: str
    language: str = "python"
    title: str = ""

    @property
    def long(self) -> bool:
        return self.text.count("\n") > 10


@dataclass(frozen=True)
class TableEntry:
    """A cell of a table."""

    text: str
    tone: Tone = ""
    #: Small print under the text.
    note: str = ""


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[str | TableEntry]]
    caption: str = ""
    #: The columns that hold figures, which are set to the right.
    figures: range = range(0)

    @property
    def entries(self) -> list[list[TableEntry]]:
        return [
            [c if isinstance(c, TableEntry) else TableEntry(c) for c in row] for row in self.rows
        ]


Block = Line | Bullets | Code | Table


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]
