"""``durabench audit``."""

from contextlib import ExitStack
from typing import Annotated

import typer

from durabench.cli import options


def command(
    run: Annotated[
        str, typer.Option(metavar="CMD", help="The shell command to crash. It saves in {dir}.")
    ],
    check: Annotated[
        str,
        typer.Option(
            metavar="CMD",
            help="Exits with 0 if {dir} is as it should be. {output} is a file of all that --run had "
            "printed before the crash.",
        ),
    ],
    directory: Annotated[
        str | None,
        typer.Argument(
            metavar="[DIR]",
            help="The storage to ask about. Without it, the program alone is judged.",
        ),
    ] = None,
    setup: Annotated[
        str, typer.Option(metavar="CMD", help="Fills {dir} first. What it leaves is flushed.")
    ] = "",
    faults: Annotated[
        list[str] | None,
        typer.Option(
            "--fault",
            metavar="F",
            help="kill, io-error, power-cut, client-loss, link-loss or all. The default is power-cut, "
            "and on a network mount the last two as well. Repeatable.",
        ),
    ] = None,
    engine: options.Engine = None,
    filesystems: options.Filesystems = None,
    mount: options.Mount = None,
    unmount: options.Unmount = None,
    other_client: options.OtherClient = None,
    seed: options.Seed = None,
    budget: options.Budget = None,
    max_states: options.MaxStates = None,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The longest that any one command may take: 10 minutes."),
    ] = None,
    fail_fast: options.FailFast = False,
    label: options.Label = "",
    out: options.Out = None,
    junit: options.Junit = None,
) -> None:
    """Crash any program, unchanged, and run your check on what is left.

    It cuts the power, and with --fault it also kills the program and fails its calls. Exits with 0
    if it is safe, 1 if any state failed, 2 if a command fails with no fault, and 3 if its safety is
    unknown.
    """
    from durabench.cli.junit import junit_of
    from durabench.records.result_writer import result_path

    path = result_path("audit", out)
    with junit_of(path, junit):
        from durabench.cli.progress import while_planning
        from durabench.cli.running import carry_out, conclude
        from durabench.runs.audit import planned_audit
        from durabench.runs.mounts import own_mount
        from durabench.runs.request import Request

        request = Request(
            directories=[] if directory is None else [directory],
            faults=faults or (),
            engine=engine,
            filesystems=filesystems or (),
            mount=mount,
            unmount=unmount,
            other_client=other_client,
            seed=seed,
            budget=budget,
            max_states=max_states,
            timeout=timeout,
            label=label,
            fail_fast=fail_fast,
        )
        with ExitStack() as stack:
            request = stack.enter_context(own_mount(request))
            with while_planning("Rehearsing the commands with no fault"):
                plan = stack.enter_context(planned_audit(request, setup, run, check))
            carry_out(plan, path)
    raise typer.Exit(conclude(path))
