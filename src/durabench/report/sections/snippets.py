"""The code that a report gives its reader to paste."""

from dataclasses import replace

from durabench.records.cells import Row
from durabench.report.blocks import Code
from durabench.report.labels import row_name
from durabench.report.load.results import Results
from durabench.snippets.snippet import snippet_named


def snippet(row: Row, results: Results) -> Code | None:
    """Return the code that was timed and crashed for this row.

    There is none for a library as it comes, for the user's own class, or for a recipe in minidb.
    """
    text = _stored_source(row, results) or _source_by_name(row)
    return Code(text, title=row_name(row)) if text else None


def _stored_source(row: Row, results: Results) -> str:
    # Merged files may hold the same strategy for another number of ranks, with other code.
    for file in results.sources:
        if any(Row.of(timing) == row for timing in file.timings):
            for facts in file.run.strategies:
                if (facts.name, facts.format) == (row.strategy, row.format):
                    return facts.source
    return ""


def _source_by_name(row: Row) -> str:
    """Stand in for the code that the first release did not store. Today's makes the same calls."""
    found = snippet_named(row.strategy, row.format)
    return replace(found, sharded=row.ranks > 1).source if found else ""
