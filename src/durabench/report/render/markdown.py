"""The report as Markdown, for a pull request, a wiki or a notebook."""

import re
from collections.abc import Sequence

from durabench.report.analysis.goodput import DEFAULT_JOB, TrainingJob
from durabench.report.analysis.warnings import all_warnings
from durabench.report.blocks import Block, Bullets, Code, Line, Section, Table, TableEntry
from durabench.report.load.results import Results
from durabench.report.sections.answers import answers
from durabench.report.sections.coverage import searched_section
from durabench.report.sections.failures import failure_section
from durabench.report.sections.recovery import short_grid
from durabench.report.sections.safety import conclusion_lines, unknown_section
from durabench.report.sections.setup import headline, setup_section
from durabench.report.sections.timings import timing_section
from durabench.report.sections.warnings import incomplete_run_lines, warnings_section
from durabench.report.wording import printable

#: What must be escaped: Markdown's own marks, those of mathematics, and what makes an address a link.
_MARKS = re.compile(r"[\\`*_\[\]<>|#~&$@!]|:(?=//)|(?<=www)\.")
#: At the start of a line, these would begin a list or underline a heading.
_LIST_MARK = re.compile(r"^(\d*)([-+=.)])")
_SHORTEST_FENCE = 3


def markdown_page(results: Results, job: TrainingJob = DEFAULT_JOB) -> str:
    sections = [
        *answers(results, job),
        *warnings_section(all_warnings(results)),
        *timing_section(results),
        *short_grid(results.safety),
        *searched_section(results.safety, with_counts=True),
        *failure_section(results.safety),
        *unknown_section(results.safety),
        *setup_section(results),
    ]
    opening = [Line(headline(results)), *incomplete_run_lines(results), *conclusion_lines(results)]
    return f"# durabench report\n\n{as_markdown(sections, opening)}"


def as_markdown(sections: Sequence[Section], opening: Sequence[Line] = ()) -> str:
    """Write the ``opening`` lines, and then the sections."""
    parts = [_line(line) for line in opening]
    for section in sections:
        parts += [f"## {_escaped(section.title)}", *map(_block, section.blocks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _escaped(text: str) -> str:
    return _MARKS.sub(r"\\\g<0>", printable(text).strip())


def _line(line: Line) -> str:
    if line.lead:
        return f"**{_escaped(line.lead)}** {_escaped(line.text)}"
    return _LIST_MARK.sub(r"\1\\\2", _escaped(line.text))


def _block(block: Block) -> str:
    if isinstance(block, Line):
        return _line(block)
    if isinstance(block, Bullets):
        return "\n".join(f"- {_line(line)}" for line in block.items)
    if isinstance(block, Code):
        # The fence must be longer than any row of backticks in the code.
        longest = max(map(len, re.findall("`+", block.text)), default=0)
        fence = "`" * max(_SHORTEST_FENCE, longest + 1)
        title = f"# {printable(block.title)}\n" if block.title else ""
        return f"{fence}{block.language}\n{title}{block.text}\n{fence}"
    return _table(block)


def _table(table: Table) -> str:
    rule = [
        "--:" if column in table.number_columns else "---" for column in range(len(table.headers))
    ]
    rows = [map(_escaped, table.headers), rule, *(map(_entry, row) for row in table.entries)]
    caption = f"### {_escaped(table.caption)}\n\n" if table.caption else ""
    return caption + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _entry(entry: TableEntry) -> str:
    return _escaped(entry.text) + (f" ({_escaped(entry.note)})" if entry.note else "")
