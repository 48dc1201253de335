"""``durabench compare``."""

from pathlib import Path
from typing import Annotated

import typer

from durabench.cli import options
from durabench.records.errors import BadInputError


def command(
    old: Annotated[Path, typer.Argument(help="The result to compare against.", readable=False)],
    new: Annotated[
        Path | None,
        typer.Argument(
            help="The result to judge. Leave it out to compare the targets of one file.",
            readable=False,
        ),
    ] = None,
    labels: options.FileLabels = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="NAME",
            help="The old target and then the new, by name or filesystem. "
            "Give one to take it from both files, or to set it against the rest of one file.",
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
    """Compare two results, or the targets of one: ratios of times, verdicts, and what differed.

    A check exits with 3 if it could not be made: there were too few rounds, or the host was busy, or a
    cell is unknown that was safe or absent before, or a cell is no longer tested.
    """
    from rich.console import Console

    from durabench.report.analysis.checks import check, parse_slowdown
    from durabench.report.analysis.comparison import compare, compare_within
    from durabench.report.load.results import load_results, with_one_target
    from durabench.report.load.target_names import find_target
    from durabench.report.render.markdown import as_markdown
    from durabench.report.render.outputs import check_outputs, write_outputs
    from durabench.report.render.terminal import rendered
    from durabench.report.sections.comparison import check_section, comparison_sections

    files, targets = [old, new] if new else [old], targets or []
    if labels and len(labels) != len(files):
        raise BadInputError("Give one --label for each file, in the same order, or none.")
    if targets[2:]:
        raise BadInputError("Give --target at most twice, for the old side and then the new.")
    max_slowdown = None if fail_on_slowdown is None else parse_slowdown(fail_on_slowdown)
    sides = [load_results([file], [labels[n]] if labels else None) for n, file in enumerate(files)]
    first, last = sides[0], sides[-1]
    if new is None and len(targets) <= 1:
        baseline = find_target(first.sources[0], targets[0]) if targets else None
        comparison = compare_within(first, baseline)
    elif targets:
        comparison = compare(with_one_target(first, targets[0]), with_one_target(last, targets[-1]))
    else:
        comparison = compare(first, last)
    checked = check(comparison, max_slowdown, fail_on_worse_verdict)
    sections = comparison_sections(comparison)
    if max_slowdown is not None or fail_on_worse_verdict:
        sections.append(check_section(checked))
    if markdown:
        check_outputs([markdown], files)
        write_outputs({markdown: as_markdown(sections)})
    Console().print(rendered(sections))
    raise typer.Exit(checked.exit_status)
