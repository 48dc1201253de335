"""Lets ``--out`` name the same file in run after run, as it does in a CI workspace."""

from pathlib import Path

import typer

from durabench.records.result_writer import set_aside


def make_way(path: Path) -> None:
    """Move an earlier result away from ``path``, and say so.

    A command does this first, so that the earlier result is not taken for its own if it then fails.
    """
    if line := set_aside(path):
        typer.echo(line, err=True)
