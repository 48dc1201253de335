"""``durabench plug``."""

import os
from pathlib import Path
from typing import Annotated

import typer

from durabench.cli import options

command = typer.Typer(
    help="Test a real drive: save until its power is cut, and check after the reboot.",
    no_args_is_help=True,
)

_STANDARD_OUTPUT = 1
_Directory = Annotated[Path, typer.Argument(metavar="DIR", help="On the drive under test.")]


@command.command()
def write(
    directory: _Directory,
    strategy: Annotated[
        str, typer.Option(metavar="S", help="Only a safe one leaves the drive alone to blame.")
    ] = "durable",
    format_name: Annotated[
        str, typer.Option("--format", metavar="F", help="For a recipe.")
    ] = "torch",
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="The bank's size.")] = "16MiB",
    seed: options.Seed = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after this many saves.")
    ] = None,
) -> None:
    """Save step after step, and print each acknowledgement. Keep the output on another machine."""
    from durabench.commands import plug

    def tell(line: str) -> None:
        typer.echo(line, err=True)

    # The log goes to a copy of standard output, because the saving child's own is silenced.
    log = os.dup(_STANDARD_OUTPUT)
    plug.write(directory, strategy, format_name, size, seed or 0, steps, log, tell)


@command.command()
def check(
    directory: Annotated[
        str, typer.Argument(metavar="DIR", help="What plug write was given, as DIR or NAME=DIR.")
    ],
    log: Annotated[Path, typer.Option(metavar="FILE", help="What plug write printed.")],
    strategy: Annotated[
        str | None, typer.Option(metavar="S", help="Needed if it was your own module:Class.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE|DIR/", help="Also write a result file, for a report."),
    ] = None,
    label: options.Label = "",
) -> None:
    """Judge DIR against the log.

    Exits with 0 if the checkpoint came back, 1 if it did not, and 3 if nothing was promised or nothing
    shows that the power was cut. After a writer that finished its --steps, it only checks the set-up.
    """
    from durabench.cli.out import make_way
    from durabench.commands import plug
    from durabench.records.result_writer import result_path
    from durabench.records.safety import assess
    from durabench.report.sections.safety import plug_lines
    from durabench.report.wording import printable

    path = result_path("plug", out) if out else None
    if path:
        make_way(path)
    result, folder = plug.check(directory, log, strategy, path, label)
    safety = assess([result])
    for line in plug_lines(safety):
        typer.echo(printable(line))
    if folder.exists():
        typer.echo(printable(f"{folder} was left as it is. Delete it when you are done."), err=True)
    raise typer.Exit(safety.level.exit_status)
