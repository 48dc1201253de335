"""Runs the programs that make and repair filesystems, under a time limit."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from durabench.records.errors import UntestableError

_WAIT_S = 300
#: How much of a failed program's output an error message quotes.
_QUOTED_CHARACTERS = 300


def find_program(name: str, package: str) -> str:
    """Return the program's path, or raise ``UntestableError`` with the package to install."""
    if path := shutil.which(name):
        return path
    raise UntestableError(
        f"{name} is not on PATH.", f"Install {package}, and put its sbin on PATH."
    )


def run_program(command: Sequence[str], package: str) -> tuple[int, str]:
    """Return the program's exit status, and the start of what it printed on standard error."""
    name, *arguments = command
    try:
        done = subprocess.run(
            [find_program(name, package), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"LC_ALL": "C"},
            timeout=_WAIT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise program_failure(f"{name} hung for {_WAIT_S} s.", package) from None
    # A program that rejects an argument says so first, and then prints its whole usage.
    complaint = done.stderr.decode(errors="replace").partition("Usage:")[0]
    return done.returncode, " ".join(complaint.split())[:_QUOTED_CHARACTERS]


def program_failure(reason: str, package: str) -> UntestableError:
    return UntestableError(reason, f"Check the free space, and that {package} works.")
