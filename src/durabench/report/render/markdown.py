"""The report as Markdown, for a pull request, a wiki or a notebook."""

import re
from collections.abc import Sequence

from durabench.report.analysis.advice import Advice
from durabench.report.analysis.goodput import DEFAULT_JOB, TrainingJob
from durabench.report.blocks import Block, Bullets, Code, Line, Section, Table, TableEntry
from durabench.report.load.results import Results
from durabench.report.sections.answers import answers
from durabench.report.sections.recovery import failure_section, short_grid
from durabench.report.sections.safety import unknown_section
from durabench.report.sections.timings import headline, setup_section, timing_section
from durabench.report.sections.warnings import cautions, unfinished, warnings_section
from durabench.report.wording import printable

# Beside Markdown's own marks: mathematics, and what would turn an address into a link.
_MARKS = re.compile(r"[\\`*_\[\]<>|#~&$@!]|:(?=//)|(?<=www)\.")
_LIST_MARK = re.compile(r"^(\d*)([-+=.)])")


def markdown_page(results: Results, job: TrainingJob = DEFAULT_JOB) -> str:
    advice = Advice(results)
    sections = [
        *answers(advice, job),
        *warnings_section(cautions(results)),
        *timing_section(advice),
        *short_grid(advice.safety),
        *failure_section(advice.safety),
        *unknown_section(advice.safety),
        *setup_section(results),
    ]
    opening = [Line(headline(results)), *unfinished(results)]
    return f"# durabench report\n\n{as_markdown(sections, opening)}"


def as_markdown(sections: Sequence[Section], opening: Sequence[Line] = ()) -> str:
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
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
        title = f"# {printable(block.title)}\n" if block.title else ""
        return f"{fence}{block.language}\n{title}{block.text}\n{fence}"
    return _table(block)


def _table(table: Table) -> str:
    rule = ["--:" if column in table.figures else "---" for column in range(len(table.headers))]
    rows = [map(_escaped, table.headers), rule, *(map(_entry, row) for row in table.entries)]
    caption = f"### {_escaped(table.caption)}\n\n" if table.caption else ""
    return caption + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _entry(entry: TableEntry) -> str:
    return _escaped(entry.text) + (f" ({_escaped(entry.note)})" if entry.note else "")
