"""The recovery grid, which shows the verdict of each strategy under each fault, as plain tables."""

from collections.abc import Iterator
from dataclasses import replace

from durabench.records.cells import CellResult, Row
from durabench.records.safety import Safety
from durabench.records.verdicts import Fault
from durabench.report.analysis.coverage import Coverage, search_groups
from durabench.report.blocks import Block, Line, Section, Table, TableEntry, TableRow, Tone
from durabench.report.labels import (
    FAULT_NAMES,
    engines_and_sizes,
    row_name,
    target_title,
    verdict_words,
)
from durabench.report.sections.coverage import count_entries, count_headers, counts_legend
from durabench.report.wording import MISSING

ENGINES_LEGEND = (
    "The live, block, mount and plug engines show what did happen; the model shows what may happen on "
    "any filesystem. Neither a loop image (block) nor the model proves anything about a drive."
)


def short_grid(safety: Safety) -> list[Section]:
    """Show a line for each row. Most cells share their engines and sizes, so those are footnotes."""
    footnotes: dict[str, int] = {}

    def entry(cell: CellResult) -> TableEntry:
        if not cell.searches:
            return TableEntry(MISSING)
        number = footnotes.setdefault(engines_and_sizes(*cell.deciding), len(footnotes) + 1)
        return TableEntry(f"{verdict_words(cell)} [{number}]", Tone(cell.level))

    tables: list[Block] = [
        Table(
            ["Strategy", *(FAULT_NAMES[fault] for fault in faults)],
            [[row_name(row), *(entry(safety.cell(row, f)) for f in faults)] for row in rows],
            caption=title,
        )
        for title, rows, faults in _by_target(safety)
    ]
    notes = " ".join(f"[{number}] {text}." for text, number in footnotes.items())
    blocks = [*tables, Line(notes, aside=True), Line(ENGINES_LEGEND, aside=True)]
    return [Section("Recovery", blocks)] if tables else []


def full_grid(safety: Safety) -> list[Section]:
    """Show a line for each fault and engine, with how much of its bound was tried."""
    searches = [search for cell in safety.cells for search in cell.searches]
    counts = count_headers(Coverage.of(searches))
    headers = ["Strategy", "Fault", "Verdict", "Engine", *counts]
    numbers = range(len(headers) - len(counts), len(headers))
    tables: list[Block] = []
    for title, rows, faults in _by_target(safety):
        lines = [line for row in rows for line in _search_lines(safety, row, faults)]
        lines = [line[: len(headers)] for line in lines]
        tables.append(Table(headers, lines, caption=title, number_columns=numbers))
    legend = [Line(text, aside=True) for text in (counts_legend(counts), ENGINES_LEGEND) if text]
    return [Section("Recovery", [*tables, *legend])] if tables else []


def _search_lines(safety: Safety, row: Row, faults: list[Fault]) -> Iterator[TableRow]:
    name = row_name(row)
    for fault in faults:
        cell = safety.cell(row, fault)
        for group in search_groups(cell):
            alone = replace(cell, searches=group.searches)
            verdict = TableEntry(verdict_words(alone), Tone(alone.level))
            yield [name, fault, verdict, engines_and_sizes(*group.searches), *count_entries(group)]
            name = ""  # Only the row's first line names it.


def _by_target(safety: Safety) -> Iterator[tuple[str, list[Row], list[Fault]]]:
    """Yield the title of each target that has rows, those rows, and the faults searched there."""
    for name, target in safety.targets.items():
        if rows := [row for row in safety.rows if row.target == name]:
            faults = [f for f in safety.faults if any(safety.cell(row, f).searches for row in rows)]
            yield target_title(name, target), rows, faults
