"""``durabench run``."""

from pathlib import Path
from typing import Annotated

import typer

from durabench.cli import options

_MOST_ROUNDS = 10_000


def command(
    directories: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DIR]...", help="Targets, each DIR or NAME=DIR. By default, here."),
    ] = None,
    workload: Annotated[
        str,
        typer.Option(
            metavar="NAME|FILE", help="A built-in workload such as quick, or a TOML file."
        ),
    ] = "default",
    size: Annotated[
        str | None, typer.Option("--size", metavar="SIZE", help="The bank's size, as in 2GiB.")
    ] = None,
    from_checkpoint: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Save the tensors of your own checkpoint: a file or its folder."
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="cpu|cuda|cuda:N", help="Where the bank is, so that saves pay to copy it out."
        ),
    ] = None,
    strategies: options.Strategies = None,
    formats: options.Formats = None,
    filesystems: options.Filesystems = None,
    mount: options.Mount = None,
    unmount: options.Unmount = None,
    other_client: options.OtherClient = None,
    faults: options.Faults = None,
    rounds: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MOST_ROUNDS,
            metavar="N",
            help="Timed saves of each strategy. By default, enough to rank the best.",
        ),
    ] = None,
    ranks: options.Ranks = None,
    seed: options.Seed = None,
    crash_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The bank's size in the searches for faults.")
    ] = None,
    budget: options.Budget = None,
    max_states: options.MaxStates = None,
    sustain: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Also save without a pause for so long: durable, or each --strategy.",
        ),
    ] = None,
    timeout: options.Timeout = None,
    label: options.Label = "",
    out: options.Out = None,
    dry_run: options.DryRun = False,
) -> None:
    """Time each way of saving, crash it, and write a report."""
    from durabench.cli.out import make_way
    from durabench.cli.progress import while_planning
    from durabench.cli.running import carry_out
    from durabench.records.result_writer import result_path
    from durabench.runs.calibration import calibrated
    from durabench.runs.mounts import own_mount
    from durabench.runs.planning import plan_run
    from durabench.runs.request import Request
    from durabench.storage.image import hide_mounts_of
    from durabench.system.processes.teams import launched_team

    request = Request(
        directories=directories or (),
        workload=workload,
        size=size,
        from_checkpoint=from_checkpoint,
        device=device,
        strategies=strategies or (),
        formats=formats or (),
        filesystems=filesystems or (),
        mount=mount,
        unmount=unmount,
        other_client=other_client,
        faults=faults or (),
        rounds=rounds,
        ranks=ranks,
        seed=seed,
        crash_size=crash_size,
        budget=budget,
        max_states=max_states,
        sustain=sustain,
        timeout=timeout,
        label=label,
    )
    path = result_path("run", out)
    with launched_team() as team, own_mount(request, team.size) as request:
        if not (dry_run or team.rank):
            make_way(path)
        with while_planning("Trying a few saves"):
            plan = calibrated(plan_run(request, team))
        # torchrun's other ranks are no children of this process, and must see its mounts.
        if team.size == 1:
            hide_mounts_of(plan.storages)
        carry_out(plan, path, dry_run, team)
    raise typer.Exit(_report(path))


def _report(path: Path) -> int:
    """Print the summary, write the page, and return the exit status."""
    from rich.console import Console

    from durabench.cli.running import mention_recordings
    from durabench.records.result_writer import page_of, unused_path
    from durabench.report.load.results import load_results
    from durabench.report.render.html import html_page
    from durabench.report.render.outputs import write_outputs
    from durabench.report.render.terminal import summary

    results = load_results([path])
    Console().print(summary(results))
    page = unused_path(page_of(path))
    write_outputs({page: html_page(results)})
    typer.echo(f"\nResults: {path}\nReport:  {page}")
    mention_recordings(path)
    return results.safety.run_status
