"""The parts that a report is made of. They hold plain text, which each renderer escapes its own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from durabench.records.cells import Level
from durabench.records.verdicts import Verdict

#: Code with more line breaks than this is folded away, or moved further down.
_MOST_SHORT_CODE_BREAKS = 10


class Tone(StrEnum):
    """The colour of a piece of text, which only ever repeats what the words say.

    The values are the page's CSS classes, and ``Tone(level)`` is the tone of a ``Level``.
    """

    PLAIN = ""
    GOOD = Level.SAFE
    BAD = Level.UNSAFE
    DOUBTFUL = Level.UNKNOWN


def tone_of(verdict: Verdict) -> Tone:
    """Return the tone of a single crash state. A whole cell takes the tone of its ``Level``."""
    if verdict.unsafe:
        return Tone.BAD
    return Tone.GOOD if verdict.tested else Tone.DOUBTFUL


@dataclass(frozen=True)
class Line:
    """A paragraph, or one item of a list."""

    text: str
    #: Words to show in bold before the text. The tone colours only these.
    lead: str = ""
    tone: Tone = Tone.PLAIN
    #: Whether it is small print, such as a legend or a caveat.
    aside: bool = False


@dataclass(frozen=True)
class Bullets:
    """A bulleted list."""

    items: list[Line]


@dataclass(frozen=True)
class Code:
    """Source code or a shell command, for the reader to copy."""

    text: str
    language: str = "python"
    title: str = ""

    @property
    def long(self) -> bool:
        return self.text.count("\n") > _MOST_SHORT_CODE_BREAKS


@dataclass(frozen=True)
class TableEntry:
    """What stands in one row and column of a table."""

    text: str
    tone: Tone = Tone.PLAIN
    #: Small print to show under the text.
    note: str = ""


#: One row of a table. A bare string stands for an entry with no tone and no note.
TableRow = list[str | TableEntry]


@dataclass(frozen=True)
class Table:
    """A table with one row of headers."""

    headers: list[str]
    rows: list[TableRow]
    caption: str = ""
    #: The columns that hold numbers, which are aligned to the right. The first column is 0.
    number_columns: Sequence[int] = ()

    @property
    def entries(self) -> list[list[TableEntry]]:
        """The rows, with each bare string made into an entry."""
        return [[TableEntry(e) if isinstance(e, str) else e for e in row] for row in self.rows]


Block = Line | Bullets | Code | Table


@dataclass(frozen=True)
class Section:
    """A titled part of a report."""

    title: str
    blocks: list[Block]


def sections_of(blocks_by_title: dict[str, list[Block]]) -> list[Section]:
    """Return a section for each title that has any blocks."""
    return [Section(title, blocks) for title, blocks in blocks_by_title.items() if blocks]
