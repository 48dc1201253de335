"""What ``run`` and ``crash`` show while they carry out a plan."""

import shlex
from dataclasses import replace
from pathlib import Path

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from durabench.cli.progress import bars
from durabench.records.result_writer import check_result_path, default_result_path
from durabench.runs.execution import execute, follow, started, status_of
from durabench.runs.outline import outline
from durabench.runs.plan import Plan
from durabench.system.processes.teams import Team

_INTERRUPTED = 130


def carry_out(
    plan: Plan, out: Path | None, dry_run: bool, team: Team | None = None
) -> tuple[Path, int]:
    """The result file and the exit status. Of torchrun's ranks, only rank 0 returns."""
    team = team or Team()
    if team.rank:
        if not dry_run:
            follow(plan, team)
        raise typer.Exit
    path = out or default_result_path(plan.command)
    check_result_path(path)
    table = Table.grid("", "", padding=(0, 2))
    table.columns[1].overflow = "fold"
    for title, text in outline(plan):
        table.add_row(Text(title, "bold"), Text(text))
    Console(stderr=not dry_run).print(table)
    if dry_run:
        raise typer.Exit
    try:
        with bars() as watcher, started(plan, path, watcher) as session:
            execute(replace(session, team=team))
    except KeyboardInterrupt:
        command = shlex.join(["durabench", "report", str(path)])
        why = " (torchrun stops every rank when one dies)" if team.size > 1 else ""
        typer.echo(f"Interrupted{why}. For what was measured so far: {command}", err=True)
        raise typer.Exit(_INTERRUPTED) from None
    return path, status_of(session)
