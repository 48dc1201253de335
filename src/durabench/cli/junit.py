"""Writes the JUnit file of ``crash`` and ``audit``, however they end.

A CI server that found no file, or an earlier run's, would not learn that this run broke off. This module
imports no torch, so that it also covers the seconds which that import takes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.cli.out import make_way
from durabench.report.load.results import Results, load_results
from durabench.report.render.junit import junit_xml
from durabench.report.render.outputs import check_outputs, write_outputs


def write_no_verdicts(junit: Path, results: list[Path]) -> None:
    """Write a JUnit file that holds one error, in place of any that an earlier run left."""
    check_outputs([junit], results)
    write_outputs({junit: junit_xml(Results([]))})


@contextmanager
def junit_of(result: Path, junit: Path | None) -> Iterator[None]:
    """Make both paths ready at once, and write the result's verdicts to ``junit`` when the block ends."""
    if junit:
        # This is what stays if the run dies of SIGKILL.
        write_no_verdicts(junit, [result])
    make_way(result)
    try:
        yield
    finally:
        if junit and result.exists() and result.stat().st_size > 0:
            write_outputs({junit: junit_xml(load_results([result]))})
