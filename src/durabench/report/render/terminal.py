"""Reports for the terminal, as things for a rich console to print. Imports no plotting library."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import rich.table
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import ControlType, Segment
from rich.style import Style
from rich.text import Text

from durabench.report.analysis.advice import Advice
from durabench.report.analysis.goodput import DEFAULT_JOB, TrainingJob
from durabench.report.blocks import Block, Bullets, Code, Line, Section, Table, TableEntry
from durabench.report.load.results import Results
from durabench.report.sections.answers import answers
from durabench.report.sections.recovery import (
    failure_section,
    full_grid,
    short_grid,
)
from durabench.report.sections.safety import conclusion_section, unknown_section
from durabench.report.sections.timings import headline, timing_section
from durabench.report.sections.warnings import (
    cautions,
    recorded_notes,
    unfinished,
    warnings_section,
)
from durabench.report.wording import listed, printable

_TEXT_COLUMNS = 100
_STYLES = {"": "", "safe": "green", "unsafe": "red", "unknown": "yellow"}


def summary(results: Results, job: TrainingJob = DEFAULT_JOB) -> RenderableType:
    """The five answers, then every timing and verdict. Without timings, the recovery summary."""
    advice = Advice(results)
    if not advice.races:
        return recovery_summary(results)
    sections = [
        *_long_code_last(answers(advice, job)),
        *timing_section(advice, wide=False),
        *short_grid(advice.safety),
        *unknown_section(advice.safety),
        *warnings_section(cautions(results)),
    ]
    return rendered(sections, [Line(headline(results), "durabench:"), *unfinished(results)])


def _long_code_last(sections: list[Section]) -> list[Section]:
    """A recipe's code would push the other answers off the screen."""
    first, *others = sections
    long = [block for block in first.blocks if isinstance(block, Code) and block.long]
    if not long:
        return sections
    pointer = Line(f"The code for {listed(code.title for code in long)} is further down.")
    kept = Section(first.title, [*(block for block in first.blocks if block not in long), pointer])
    return [kept, *others, Section("Code to paste", [*long])]


def recovery_summary(results: Results) -> RenderableType:
    """The verdicts, then each failure with its cause, its fix and the command that rebuilds it."""
    grid = results.safety
    sections = [
        *full_grid(grid),
        *failure_section(grid),
        *unknown_section(grid),
        *warnings_section(recorded_notes(results)),
        *conclusion_section(grid),
    ]
    return rendered(sections, unfinished(results))


def as_text(renderable: RenderableType) -> str:
    """Return what a terminal without colours would show."""
    console = Console(width=_TEXT_COLUMNS, color_system=None)
    with console.capture() as capture:
        console.print(renderable)
    return capture.get()


def rendered(sections: Sequence[Section], opening: Sequence[Line] = ()) -> RenderableType:
    parts: list[RenderableType] = [_text(line) for line in opening]
    for section in sections:
        parts += [Text()] * bool(parts) + [Text(printable(section.title), "bold underline")]
        for place, block in enumerate(section.blocks):
            parts += [Text()] * (place > 0 and _stands_apart(block, section.blocks[place - 1]))
            parts += _parts(block)
    return Group(*parts)


def _stands_apart(block: Block, before: Block) -> bool:
    if isinstance(block, Line):
        return bool(block.tone) or (isinstance(before, Code) and not block.aside)
    return isinstance(block, Table) or (isinstance(block, Code) and block.long)


def _parts(block: Block) -> Iterator[RenderableType]:
    if isinstance(block, Line):
        yield _text(block)
    elif isinstance(block, Bullets):
        bullets = rich.table.Table.grid(padding=(0, 1, 0, 0))
        bullets.add_column()
        bullets.add_column(overflow="fold")
        for line in block.items:
            bullets.add_row("-", _text(line))
        yield Padding(bullets, (0, 0, 0, 2), expand=False)
    elif isinstance(block, Code):
        lines = [f"# {block.title}"] * bool(block.title) + block.text.split("\n")
        yield _Unbroken([f"    {printable(line)}".rstrip() for line in lines])
    else:
        if block.caption:
            yield Text(printable(block.caption), "bold")
        yield _table(block)


def _text(line: Line) -> Text:
    lead = (f"{printable(line.lead)} ", f"bold {_STYLES[line.tone]}") if line.lead else ""
    return Text.assemble(lead, printable(line.text), style="dim" if line.aside else "")


def _table(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=None, pad_edge=False, header_style="italic")
    for column, header in enumerate(table.headers):
        figure = column in table.figures
        # Folded, never cut: two names may differ only at their ends.
        drawn.add_column(Text(header), justify="right" if figure else "left", overflow="fold")
    for row in table.entries:
        breaks = (" " if n == 0 or n in table.figures else "\n" for n in range(len(row)))
        drawn.add_row(*map(_entry, row, breaks))
    return drawn


def _entry(entry: TableEntry, before_note: str) -> Text:
    note = (before_note + printable(entry.note), "dim") if entry.note else ""
    return Text.assemble((printable(entry.text), _STYLES[entry.tone]), note)


@dataclass(frozen=True)
class _Unbroken:
    """Lines to copy, which the console must neither wrap nor crop, however narrow it is."""

    lines: list[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines:
            too_wide = Text(line).cell_len > options.max_width
            # Rich takes a control segment to have no width, and prints it as it is if it has a style.
            yield Segment(line, Style(color="cyan"), [(ControlType.HOME,)] if too_wide else None)
            yield Segment.line()
