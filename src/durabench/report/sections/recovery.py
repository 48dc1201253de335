"""The recovery grid and its failures, for the terminal and for Markdown."""

from dataclasses import replace

from durabench.records.cells import CellResult, Row
from durabench.records.safety import Safety
from durabench.records.verdicts import Fault
from durabench.report.analysis.failures import chief_failures
from durabench.report.blocks import Block, Bullets, Code, Line, Section, Table, TableEntry
from durabench.report.labels import basis, cell_title, row_name, verdict_words
from durabench.report.wording import FAULT_NAMES, MISSING, target_title

ENGINES_LEGEND = (
    "The live, block and plug engines show what did happen; the model shows what may happen on any "
    "filesystem. Neither a loop image (block) nor the model proves anything about a drive."
)


def short_grid(grid: Safety) -> list[Section]:
    """A line for each row. Footnotes hold the engines and sizes, which most cells share."""
    bases: dict[str, int] = {}

    def entry(finding: CellResult) -> TableEntry:
        if not finding.searches:
            return TableEntry(MISSING)
        number = bases.setdefault(basis(*finding.deciding), len(bases) + 1)
        return TableEntry(f"{verdict_words(finding)} [{number}]", finding.level.value)

    tables: list[Block] = [
        Table(
            ["Strategy", *(FAULT_NAMES[fault] for fault in faults)],
            [[row_name(row), *(entry(grid.cell(row, fault)) for fault in faults)] for row in rows],
            caption=title,
        )
        for title, rows, faults in _by_target(grid)
    ]
    notes = " ".join(f"[{number}] {basis}." for basis, number in bases.items())
    blocks = [*tables, Line(notes, aside=True), Line(ENGINES_LEGEND, aside=True)]
    return [Section("Recovery", blocks)] if tables else []


def full_grid(grid: Safety) -> list[Section]:
    """A line for each search, with the states that it tried."""
    tables: list[Block] = []
    for title, rows, faults in _by_target(grid):
        lines: list[list[str | TableEntry]] = []
        for row in rows:
            searches = [(f, search) for f in faults for search in grid.cell(row, f).searches]
            for place, (fault, search) in enumerate(searches):
                alone = replace(grid.cell(row, fault), searches=[search])
                verdict = TableEntry(verdict_words(alone), alone.level.value)
                states = f"{search.tried:,} of {search.total:,}" if search.total else MISSING
                lines.append([row_name(row) * (place == 0), fault, verdict, basis(search), states])
        headers = ["Strategy", "Fault", "Verdict", "Engine", "States"]
        tables.append(Table(headers, lines, caption=title, figures=range(4, 5)))
    return [Section("Recovery", [*tables, Line(ENGINES_LEGEND, aside=True)])] if tables else []


def _by_target(grid: Safety) -> list[tuple[str, list[Row], list[Fault]]]:
    groups = []
    for name, target in grid.targets.items():
        if rows := [row for row in grid.rows if row.target == name]:
            faults = [f for f in grid.faults if any(grid.cell(row, f).searches for row in rows)]
            groups.append((target_title(name, target), rows, faults))
    return groups


def failure_section(grid: Safety) -> list[Section]:
    blocks: list[Block] = []
    for finding in grid.cells:
        for failure in chief_failures(finding):
            blocks.append(Line(failure.headline, lead=f"{cell_title(finding)}:", tone="unsafe"))
            blocks.append(Bullets([Line(text, lead=f"{name}:") for name, text in failure.facts]))
            if failure.replay_command:
                blocks.append(Code(failure.replay_command, language="sh"))
    return [Section("Failures", blocks)] if blocks else []
