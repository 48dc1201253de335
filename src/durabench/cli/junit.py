"""Writes the JUnit file of ``crash`` and ``audit``, however they end.

A CI server that found no file, or an earlier run's, would not learn that this run broke off. This module
imports no torch, so that it also covers the seconds which that import takes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.records.result_writer import check_result_path
from durabench.report.load.results import Results, load_results
from durabench.report.render.junit import junit_xml
from durabench.report.render.outputs import check_outputs, write_outputs


@contextmanager
def junit_of(result: Path, junit: Path | None) -> Iterator[None]:
    """Check both paths at once, and write the result's verdicts to ``junit`` when the block ends."""
    if junit is None:
        yield
        return
    check_outputs([junit], [result])
    recorded = False
    try:
        check_result_path(result)
        try:
            yield
        finally:
            recorded = result.exists() and result.stat().st_size > 0
    finally:
        write_outputs({junit: junit_xml(load_results([result]) if recorded else Results([]))})
