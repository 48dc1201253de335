"""``durabench doctor``."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    directories: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DIR]...",
            help="Directories on the storage to test. The working directory by default.",
        ),
    ] = None,
) -> None:
    """Say what can be tested here, and how to get the rest.

    Also clears the folders, mounts and loop devices that a killed run left.
    """
    from durabench.commands.doctor import examine

    for line in examine([Path(text) for text in directories or ["."]]):
        typer.echo(line)
