"""``durabench compare``."""

from pathlib import Path
from typing import Annotated

import typer

from durabench.cli import options
from durabench.records.errors import BadInputError


def command(
    old: Annotated[Path, typer.Argument(help="The result to compare against.", readable=False)],
    new: Annotated[Path, typer.Argument(help="The result to judge.", readable=False)],
    labels: options.FileLabels = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="NAME",
            help="The target to take from each file, which may be the same file.",
        ),
    ] = None,
    fail_on_slowdown: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT", help="Exit 1 if a time is shown to have grown by more, such as 10%."
        ),
    ] = None,
    fail_on_worse_verdict: Annotated[
        bool, typer.Option("--fail-on-worse-verdict", help="Exit 1 if any verdict is worse.")
    ] = False,
    markdown: options.MarkdownFile = None,
) -> None:
    """Compare two results: ratios with confidence intervals, verdicts, and what differed.

    A check exits with 3 if it could not be made: there were too few rounds, or a cell is unknown that
    was safe or absent before, or a cell is no longer tested.
    """
    from rich.console import Console

    from durabench.report.analysis.checks import check, parse_slowdown
    from durabench.report.analysis.comparison import compare
    from durabench.report.load.results import load_results, with_one_target
    from durabench.report.render.markdown import as_markdown
    from durabench.report.render.outputs import check_outputs, write_outputs
    from durabench.report.render.terminal import rendered
    from durabench.report.sections.comparison import check_section, comparison_sections

    files = [old, new]
    for flag, values in (("--label", labels), ("--target", targets)):
        if values and len(values) != len(files):
            raise BadInputError(
                f"Give {flag} twice, for the old file and then the new, or not at all."
            )
    max_slowdown = None if fail_on_slowdown is None else parse_slowdown(fail_on_slowdown)
    sides = [load_results([file], [labels[n]] if labels else None) for n, file in enumerate(files)]
    if targets:
        sides = list(map(with_one_target, sides, targets))
    comparison = compare(*sides)
    checked = check(comparison, max_slowdown, fail_on_worse_verdict)
    sections = comparison_sections(comparison)
    if max_slowdown is not None or fail_on_worse_verdict:
        sections.append(check_section(checked))
    if markdown:
        check_outputs([markdown], files)
        write_outputs({markdown: as_markdown(sections)})
    Console().print(rendered(sections))
    raise typer.Exit(checked.exit_status)
