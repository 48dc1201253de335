"""``durabench train``."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from durabench.cli import options
from durabench.records.errors import BadInputError


def command(
    script: Annotated[
        Path,
        typer.Argument(
            metavar="SCRIPT", help="A Python script that trains, saves, and resumes by itself."
        ),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- ARGS]",
            help="The script's own arguments. {dir} is the scratch folder in which it runs.",
        ),
    ] = None,
    directory: Annotated[
        str | None,
        typer.Option(
            "--dir",
            metavar="DIR",
            help="The storage to ask about. Without it, the script alone is judged.",
        ),
    ] = None,
    setup: Annotated[
        str,
        typer.Option(metavar="CMD", help="A shell command that fills {dir} first, as with links."),
    ] = "",
    checkpoints: Annotated[
        str,
        typer.Option(
            metavar="PATTERN",
            help="The files or folders that it resumes from, such as 'step-*', if it saves others too.",
        ),
    ] = "",
    writable: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="Let it write here too, as for a log or a cache. Repeatable."
        ),
    ] = None,
    cold: Annotated[
        bool, typer.Option("--cold", help="Start a new Python for every run, which is far slower.")
    ] = False,
    faults: Annotated[
        list[str] | None,
        typer.Option(
            "--fault",
            metavar="F",
            help="kill, io-error, power-cut, client-loss, link-loss or all. The default is kill and "
            "power-cut, and on a network mount the last two as well. Repeatable.",
        ),
    ] = None,
    engine: options.Engine = None,
    filesystems: options.Filesystems = None,
    seed: options.Seed = None,
    budget: options.Budget = None,
    max_states: options.MaxStates = None,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The longest that one run may take: 10 minutes."),
    ] = None,
    fail_fast: options.FailFast = False,
    label: options.Label = "",
    out: options.Out = None,
    junit: options.Junit = None,
) -> None:
    """Crash your training script, unchanged, and see whether it resumes bit for bit.

    After each crash it runs the script again to its end. That run must repeat no step that had been
    saved, and must end with the checkpoint of a run that never crashed. Exits with 0 if it is safe, 1
    if any state failed, 2 if the script fails with no fault, and 3 if its safety is unknown.
    """
    # OpenMP reads this when torch is imported. Its idle threads would spin, and starve the engine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from durabench.cli.junit import junit_of
    from durabench.records.result_writer import result_path

    if any("{dir}" in str(value) for value in (out, directory)):
        raise BadInputError(
            "{dir} was given to a flag of durabench. The script's own arguments go after --, as in "
            "durabench train train.py -- --out {dir}/run."
        )
    path = result_path("train", out)
    with junit_of(path, junit), ExitStack() as stack:
        from durabench.cli.progress import while_planning
        from durabench.cli.rate import rate_reported
        from durabench.cli.running import carry_out, conclude
        from durabench.runs.request import Request
        from durabench.runs.train import ScriptRequest, planned_training

        request = Request(
            directories=[] if directory is None else [directory],
            faults=faults or (),
            engine=engine,
            filesystems=filesystems or (),
            seed=seed,
            budget=budget,
            max_states=max_states,
            timeout=timeout,
            label=label,
            fail_fast=fail_fast,
        )
        asked = ScriptRequest(script, arguments or (), setup, checkpoints, writable or (), cold)
        with while_planning("Running the script with no fault"):
            plan = stack.enter_context(planned_training(request, asked))
        with rate_reported(path):
            carry_out(plan, path)
    raise typer.Exit(conclude(path))
