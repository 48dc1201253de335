"""What ``run``, ``crash`` and ``audit`` show and write around the execution of a plan."""

import shlex
from pathlib import Path

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from durabench.cli.progress import shown_progress
from durabench.records.result_writer import check_result_path, recordings_of
from durabench.records.sizes import format_size
from durabench.report.load.results import load_results
from durabench.report.render.terminal import recovery_summary
from durabench.runs.execute import execute
from durabench.runs.outline import outline
from durabench.runs.plan import Plan
from durabench.runs.turns import follow
from durabench.system.linux.cache import disk_usage_bytes
from durabench.system.processes.teams import Team

_INTERRUPTED = 130


def carry_out(plan: Plan, path: Path, dry_run: bool = False, team: Team | None = None) -> None:
    """Show the plan, and write its result file. Of torchrun's ranks, only rank 0 returns."""
    team = team or Team()
    if team.rank:
        if not dry_run:
            follow(plan, team)
        raise typer.Exit
    check_result_path(path)
    if lines := outline(plan):
        table = Table.grid("", "", padding=(0, 2))
        table.columns[1].overflow = "fold"
        for title, text in lines:
            table.add_row(Text(title, "bold"), Text(text))
        Console(stderr=not dry_run).print(table)
    if dry_run:
        raise typer.Exit
    try:
        with shown_progress() as watcher:
            execute(plan, path, watcher, team)
    except KeyboardInterrupt:
        command = shlex.join(["durabench", "report", str(path)])
        why = " (torchrun stops every rank when one dies)" if team.size > 1 else ""
        typer.echo(f"Interrupted{why}. For what was measured so far: {command}", err=True)
        raise typer.Exit(_INTERRUPTED) from None


def conclude(path: Path) -> int:
    """Print the verdicts in a result file, and return the exit status that they give."""
    results = load_results([path])
    Console().print(recovery_summary(results))
    typer.echo(f"\nResults: {path}")
    mention_recordings(path)
    return results.safety.level.exit_status


def mention_recordings(path: Path) -> None:
    """Say where the recordings of a result's failures lie and how large they are, if it has any."""
    if (folder := recordings_of(path)).is_dir():
        size = format_size(disk_usage_bytes(folder))
        typer.echo(f"Recordings of the failures, {size}, which only replay needs: {folder}")
