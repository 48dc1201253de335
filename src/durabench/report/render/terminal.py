"""Reports for the terminal, as objects that a rich console prints. This imports no plotting library."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import rich.table
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import ControlType, Segment
from rich.style import Style
from rich.text import Text

from durabench.report.analysis.goodput import DEFAULT_JOB, TrainingJob
from durabench.report.analysis.timings import timing_groups
from durabench.report.analysis.warnings import all_warnings, recorded_warnings
from durabench.report.blocks import Block, Bullets, Code, Line, Section, Table, TableEntry, Tone
from durabench.report.load.results import Results
from durabench.report.sections.answers import answers
from durabench.report.sections.coverage import searched_section
from durabench.report.sections.failures import failure_section
from durabench.report.sections.mounts import mount_section
from durabench.report.sections.recovery import full_grid, short_grid
from durabench.report.sections.safety import conclusion_section, unknown_section
from durabench.report.sections.setup import headline
from durabench.report.sections.timings import timing_section
from durabench.report.sections.warnings import incomplete_run_lines, warnings_section
from durabench.report.wording import listed, printable

_TEXT_COLUMNS = 100
_STYLES = {Tone.PLAIN: "", Tone.GOOD: "green", Tone.BAD: "red", Tone.DOUBTFUL: "yellow"}


def summary(results: Results, job: TrainingJob = DEFAULT_JOB) -> RenderableType:
    """Show the five answers, then every timing and verdict. With no timings, show the verdicts."""
    if not timing_groups(results):
        return recovery_summary(results)
    sections = [
        *_long_code_last(answers(results, job)),
        *timing_section(results, wide=False),
        *short_grid(results.safety),
        *searched_section(results.safety, with_counts=True),
        *unknown_section(results.safety),
        *warnings_section(all_warnings(results)),
    ]
    return rendered(
        sections, [Line(headline(results), "durabench:"), *incomplete_run_lines(results)]
    )


def _long_code_last(sections: list[Section]) -> list[Section]:
    """Move long code from the first answer to the end, or it would push the others off the screen."""
    first, *others = sections
    long = [block for block in first.blocks if isinstance(block, Code) and block.long]
    if not long:
        return sections
    pointer = Line(f"The code for {listed(code.title for code in long)} is further down.")
    kept = Section(first.title, [*(block for block in first.blocks if block not in long), pointer])
    return [kept, *others, Section("Code to paste", [*long])]


def recovery_summary(results: Results) -> RenderableType:
    """Show the verdicts, each failure with its cause and fix, each unknown, and the conclusion."""
    safety = results.safety
    sections = [
        *full_grid(safety),
        *searched_section(safety),
        *mount_section(safety.targets),
        *failure_section(safety),
        *unknown_section(safety),
        *warnings_section(recorded_warnings(results)),
        *conclusion_section(safety),
    ]
    return rendered(sections, incomplete_run_lines(results))


def as_text(renderable: RenderableType) -> str:
    """Return what a terminal without colours would show."""
    console = Console(width=_TEXT_COLUMNS, color_system=None)
    with console.capture() as capture:
        console.print(renderable)
    return capture.get()


def rendered(sections: Sequence[Section], opening: Sequence[Line] = ()) -> RenderableType:
    """Show the ``opening`` lines, and then the sections."""
    parts: list[RenderableType] = [_text(line) for line in opening]
    for section in sections:
        if parts:
            parts.append(Text())
        parts.append(Text(printable(section.title), "bold underline"))
        for place, block in enumerate(section.blocks):
            if place > 0 and _needs_blank_line(block, section.blocks[place - 1]):
                parts.append(Text())
            parts += _parts(block)
    return Group(*parts)


def _needs_blank_line(block: Block, before: Block) -> bool:
    if isinstance(block, Line):
        return block.tone is not Tone.PLAIN or (isinstance(before, Code) and not block.aside)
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
        yield Padding.indent(bullets, level=2)
    elif isinstance(block, Code):
        lines = block.text.split("\n")
        if block.title:
            lines.insert(0, f"# {block.title}")
        yield _UnwrappedLines([f"    {printable(line)}".rstrip() for line in lines])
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
        numbers = column in table.number_columns
        # Long text is wrapped and never cut, because two names may differ only at their ends.
        drawn.add_column(Text(header), justify="right" if numbers else "left", overflow="fold")
    # A note goes beside a name or a number, where there is room, and under anything else.
    beside = {0, *table.number_columns}
    for row in table.entries:
        drawn.add_row(*(_entry(e, " " if n in beside else "\n") for n, e in enumerate(row)))
    return drawn


def _entry(entry: TableEntry, before_note: str) -> Text:
    note = (before_note + printable(entry.note), "dim") if entry.note else ""
    return Text.assemble((printable(entry.text), _STYLES[entry.tone]), note)


@dataclass(frozen=True)
class _UnwrappedLines:
    """Lines to copy, which the console must neither wrap nor crop, however narrow it is."""

    lines: list[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines:
            too_wide = Text(line).cell_len > options.max_width
            # Rich takes a control segment to have no width, and prints it as it is if it has a style.
            yield Segment(line, Style(color="cyan"), [(ControlType.HOME,)] if too_wide else None)
            yield Segment.line()
