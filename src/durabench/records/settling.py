"""Writes the commands that would settle an unknown.

A result holds neither a named target's path nor an audited program's commands. Words in capitals
stand for those.
"""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from durabench.records.cells import Row, SearchResult
from durabench.records.schema import Run, Target
from durabench.records.sizes import size_argument
from durabench.records.targets import is_served
from durabench.records.verdicts import EngineName, Fault

_OTHER_CLIENT = ["--other-client", "SECOND_MOUNT"]


class _ProgramCommand(NamedTuple):
    """How a command that crashes a whole program, with no strategy or bank, is typed."""

    #: The words that name the program, and those that come before the directory.
    program: tuple[str, ...]
    before_directory: tuple[str, ...]
    #: The faults that need no ``--fault``.
    implied: tuple[Fault, ...]


_PROGRAM_COMMANDS = {
    "audit": _ProgramCommand(
        ("--setup", "SETUP", "--run", "RUN", "--check", "CHECK"), (), (Fault.NONE, Fault.POWER_CUT)
    ),
    "train": _ProgramCommand(("SCRIPT",), ("--dir",), (Fault.NONE,)),
}


def cell_command(
    run: Run,
    target: Target,
    row: Row,
    fault: Fault,
    directory: str = "",
    on_image: bool = True,
) -> list[str]:
    """Return the words of a command that tests one cell with no limits but the default ones."""
    whole = _PROGRAM_COMMANDS.get(run.command)
    words = ["durabench", run.command if whole else "crash"]
    if is_served(target):
        words += ["--fs", target.filesystem]
    elif directory or (target.asked and (target.host_filesystem or not target.image)):
        words += whole.before_directory if whole else ()
        words.append(directory or _target_argument(target))
    if fault is Fault.CLIENT_LOSS and not is_served(target):
        words += _client_flags(target)
    if run.label:
        words += ["--label", run.label]
    if whole:
        words += whole.program
        if fault not in whole.implied:
            words += ["--fault", fault]
    else:
        words += [*_strategy_flags(row), "--fault", fault]
    if row.ranks > 1:
        words += ["--ranks", str(row.ranks)]
    if target.image and on_image and fault is Fault.POWER_CUT:
        words += ["--fs", target.filesystem]
    return words


def search_command(
    search: SearchResult,
    *flags: str,
    directory: str = "",
    on_image: bool = True,
    repeat_real_cut: bool = True,
) -> str:
    """Return the command that repeats a search, with further ``flags``."""
    if search.engine is EngineName.PLUG and repeat_real_cut:
        return plug_command(search, directory)
    first, run = search.outcomes[0], search.file.run
    words = cell_command(run, search.target, Row.of(first), first.fault, directory, on_image)
    if search.scenario and first.fault is Fault.NONE and "--fault" in words:
        # Scenarios are looked for only when there is some fault to search them with.
        del words[words.index("--fault") : words.index("--fault") + 2]
    if run.command not in _PROGRAM_COMMANDS and (size_bytes := _asked_size_bytes(search)):
        words += ["--size", size_argument(size_bytes)]
    return shlex.join([*words, *flags])


def _asked_size_bytes(search: SearchResult) -> int | None:
    """Return the ``--size`` that leads to a search. A scenario may choose another for itself."""
    if not search.scenario:
        return search.size_bytes
    run, first = search.file.run, search.outcomes[0]
    if run.command == "crash" and run.bank:
        return run.bank.size_bytes
    ordinary = (o for o in search.file.outcomes if not o.scenario and o.fault is not Fault.NONE)
    return min((o.size_bytes for o in ordinary if o.strategy == first.strategy), default=None)


def plug_command(search: SearchResult, directory: str = "") -> str:
    """Return the two commands of a real power cut of the search's target."""
    run, target = search.file.run, search.target
    strategy = (
        [] if run.command in _PROGRAM_COMMANDS else _strategy_flags(Row.of(search.outcomes[0]))
    )
    write = ["durabench", "plug", "write", directory or target.directory or "DIR", *strategy]
    check = ["durabench", "plug", "check", directory or _target_argument(target), *strategy[:2]]
    check += [
        "--log",
        "plug.log",
        "--out",
        "plug.jsonl",
        *(["--label", run.label] if run.label else []),
    ]
    return (
        f"ssh HOST {shlex.join(write)} > plug.log  "
        f"# Cut the power of HOST, copy the log there, and run: {shlex.join(check)}"
    )


def rounds_command(run: Run, target: Target, rows: Sequence[Row], rounds: int) -> str:
    """Return the command that times some of a run's strategies again, for so many rounds."""
    words = ["durabench", "run"]
    if not is_served(target):
        words.append(_target_argument(target))
    if target.image or is_served(target):
        words += ["--fs", target.filesystem]
    if target.mount and not is_served(target):
        words += _client_flags(target)
    if run.label:
        words += ["--label", run.label]
    words += run.flags
    for strategy in dict.fromkeys(row.strategy for row in rows):
        words += ["--strategy", strategy]
    formats = list(dict.fromkeys(row.format for row in rows if row.format != "own"))
    if formats != ["torch"]:
        words += [word for name in formats for word in ("--format", name)]
    if rows[0].ranks > 1:
        words += ["--ranks", str(rows[0].ranks)]
    return shlex.join([*words, "--rounds", str(rounds)])


def _client_flags(target: Target) -> list[str]:
    restarts = target.mount and target.mount.access == "commands"
    return ["--mount", "MOUNT", "--unmount", "UNMOUNT"] if restarts else _OTHER_CLIENT


def _target_argument(target: Target) -> str:
    """Return the directory as it must be typed for the new result to merge with the old."""
    return target.directory or f"{target.host_name or target.name}=DIR"


def _strategy_flags(row: Row) -> list[str]:
    if row.format in ("torch", "own"):
        return ["--strategy", row.strategy]
    return ["--strategy", row.strategy, "--format", row.format]
