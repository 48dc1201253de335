"""``durabench report``."""

from pathlib import Path
from typing import Annotated

import typer

from durabench.cli import options
from durabench.records.errors import BadInputError
from durabench.records.sizes import parse_duration, parse_size


def command(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Result files from any machines, or pytest-benchmark's JSON.",
            readable=False,
        ),
    ],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the page, with plots.")
    ] = None,
    markdown: options.MarkdownFile = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write timings.csv and outcomes.csv.")
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the verdicts as JUnit XML.")
    ] = None,
    labels: options.FileLabels = None,
    checkpoint_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Project for your checkpoint, such as 105GiB."),
    ] = None,
    mtbf: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Your job's mean time between failures. [default: 3.09h]"
        ),
    ] = None,
    restart: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long your job takes to restart. [default: 5m]"),
    ] = None,
) -> None:
    """Report on result files: what to use, what is lost, and what it costs."""
    from rich.console import Console

    from durabench.cli.junit import write_no_verdicts
    from durabench.report.analysis.goodput import DEFAULT_JOB, TrainingJob
    from durabench.report.load.results import load_results
    from durabench.report.render.outputs import write_reports
    from durabench.report.render.terminal import summary

    job = TrainingJob(
        None if checkpoint_size is None else parse_size(checkpoint_size),
        DEFAULT_JOB.mtbf_s if mtbf is None else parse_duration(mtbf),
        DEFAULT_JOB.restart_s if restart is None else parse_duration(restart),
    )
    try:
        results = load_results(files, labels)
        written = write_reports(results, job, html=html, markdown=markdown, csv=csv, junit=junit)
    except BadInputError:
        # A CI server would show an earlier run's verdicts for this one.
        if junit and junit.is_file():
            write_no_verdicts(junit, files)
        raise
    Console().print(summary(results, job))
    for path in written:
        typer.echo(f"Wrote {path}", err=True)
