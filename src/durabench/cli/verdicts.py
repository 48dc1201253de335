"""What ``crash`` and ``audit`` show and write once they have ended."""

from pathlib import Path

import typer
from rich.console import Console

from durabench.report.load.results import load_results
from durabench.report.render.junit import junit_xml
from durabench.report.render.outputs import check_outputs, write_outputs
from durabench.report.render.terminal import recovery_summary


def report_verdicts(path: Path, junit: Path | None) -> None:
    results = load_results([path])
    Console().print(recovery_summary(results))
    typer.echo(f"\nResults: {path}")
    if junit:
        check_outputs([junit], results)
        write_outputs({junit: junit_xml(results)})
