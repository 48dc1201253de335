"""``durabench crash``."""

from contextlib import nullcontext
from typing import Annotated

import typer

from durabench.cli import options


def command(
    directory: Annotated[
        str | None,
        typer.Argument(
            metavar="[DIR]",
            help="The storage to ask about, as DIR or NAME=DIR. Without it, the saver alone is judged.",
        ),
    ] = None,
    strategies: options.Strategies = None,
    faults: options.Faults = None,
    engine: options.Engine = None,
    filesystems: options.Filesystems = None,
    mount: options.Mount = None,
    unmount: options.Unmount = None,
    other_client: options.OtherClient = None,
    formats: options.Formats = None,
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="The bank's size.")] = "4MiB",
    ranks: options.Ranks = None,
    seed: options.Seed = None,
    budget: options.Budget = None,
    max_states: options.MaxStates = None,
    timeout: options.Timeout = None,
    fail_fast: options.FailFast = False,
    label: options.Label = "",
    out: options.Out = None,
    junit: options.Junit = None,
    dry_run: options.DryRun = False,
) -> None:
    """Crash a strategy, and see what its loader gets back.

    Each search has a bound, which a pass must finish. Exits with 0 if it is safe, 1 if any state was
    not intact, and 3 if that is unknown.
    """
    from durabench.cli.junit import junit_of
    from durabench.records.result_writer import result_path

    path = result_path("crash", out)
    with nullcontext() if dry_run else junit_of(path, junit):
        from durabench.cli.progress import while_planning
        from durabench.cli.running import carry_out, conclude
        from durabench.runs.mounts import own_mount
        from durabench.runs.planning import plan_crash
        from durabench.runs.request import Request

        request = Request(
            directories=[] if directory is None else [directory],
            size=size,
            strategies=strategies or (),
            formats=formats or (),
            filesystems=filesystems or (),
            mount=mount,
            unmount=unmount,
            other_client=other_client,
            faults=faults or (),
            engine=engine,
            ranks=ranks,
            seed=seed,
            budget=budget,
            max_states=max_states,
            timeout=timeout,
            label=label,
            fail_fast=fail_fast,
        )
        with own_mount(request) as request:
            with while_planning("Trying a few saves"):
                plan = plan_crash(request)
            carry_out(plan, path, dry_run)
    raise typer.Exit(conclude(path))
