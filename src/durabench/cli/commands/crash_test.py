"""``durabench crash-test``."""

from functools import partial
from typing import Annotated

import typer


def command(
    persist: Annotated[bool, typer.Option("--persist", help="Fsync each file.")] = False,
    one: Annotated[bool, typer.Option("--one", help="Save the first bank alone.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Check what a run with the same flags left.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Save the second bank over the first.")
    ] = False,
    sleep: Annotated[
        bool, typer.Option("--sleep", help="Wait 30 s at the end, to let you pull the plug.")
    ] = False,
    tensors: Annotated[
        int,
        typer.Option(
            "--num_tensors", "--num-tensors", metavar="N", help="Tensors of 147 MiB a bank."
        ),
    ] = 3,
    directory: Annotated[
        str, typer.Option("--dir", metavar="DIR", help="Where the files go, and stay.")
    ] = "./chk/",
) -> None:
    """Save two known banks, then check them after a crash.

    This is CheckFreq's crash test. The first bank goes to model.chk and the second to model_new.chk.
    --check compares them with a reference run in ./chk-compare/, or with the seed if there is none,
    and exits with 1 unless each file holds one whole bank that could be there.
    """
    from durabench.commands import checkfreq

    test = checkfreq.CrashTest(directory, tensors, one=one, overwrite=overwrite)
    if not check:
        checkfreq.save(test, persist=persist, sleep=sleep, say=typer.echo)
        return
    warn = partial(typer.echo, err=True)
    problems = checkfreq.check(test, say=typer.echo, warn=warn)
    for problem in problems:
        warn(f"durabench: {problem}")
    raise typer.Exit(1 if problems else 0)
