"""Crashes every library under every fault, and prints the table that docs/libraries.md holds.

Exits with 0 whatever the verdicts, or with 3 if a cell could not be tested.
"""

import argparse
import importlib
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from durabench.cli import app
from durabench.records.cells import CellResult, Level
from durabench.records.errors import BadInputError
from durabench.records.verdicts import Fault, Verdict
from durabench.report.analysis.failures import failures
from durabench.report.labels import verdict_words
from durabench.report.load.results import load_results
from durabench.strategies.libraries import LIBRARIES
from durabench.strategies.registry import resolve

STRATEGIES = [name for name in LIBRARIES if name != "safetensors"]
VERDICT_STATUSES = {level.exit_status for level in Level}
BAD_INPUT_STATUS, INTERRUPTED_STATUS = 2, 130


@dataclass(frozen=True)
class Column:
    """A column of the table: one fault, and the searches that test it."""

    title: str
    fault: Fault
    #: The flags of each search. A cell gets the next one only while it is still intact.
    searches: tuple[str, ...]


def power_cut(title: str, flag: str) -> Column:
    searches = (f"{flag} --max-states=15", f"{flag} --max-states=150 --seed=1")
    return Column(f"Power cut, {title}", Fault.POWER_CUT, searches)


COLUMNS = {
    # By default, the model tries a kill at every call, except in the middle of a series of writes.
    "kill": Column("Kill", Fault.KILL, ("--engine=live --max-states=12", "--engine=model")),
    "io-error": Column("I/O error", Fault.IO_ERROR, ("--max-states=30",)),
    "ext4": power_cut("ext4", "--fs=ext4"),
    "xfs": power_cut("XFS", "--fs=xfs"),
    "btrfs": power_cut("btrfs", "--fs=btrfs"),
    "model": power_cut("model", "--engine=model"),
}

Cells = dict[tuple[str, str], CellResult]


def stage_elsewhere(directory: Path) -> None:
    """Put ``TMPDIR`` on another filesystem, as it is when checkpoints go to a network or data disk."""
    for folder in (tempfile.gettempdir(), "/dev/shm"):
        if os.access(folder, os.W_OK) and os.stat(folder).st_dev != directory.stat().st_dev:
            os.environ["TMPDIR"] = tempfile.tempdir = folder
            return
    raise BadInputError(f"Set TMPDIR to a folder on another filesystem than that of {directory}.")


def durabench(*arguments: str, log: Path | None = None, cwd: Path = Path()) -> int | None:
    """Run the command in a fork, since importing a library again takes longer than most searches."""

    def command() -> None:
        if log:
            with log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        os.chdir(cwd)
        sys.argv = ["durabench", *arguments]
        app.main()

    child = multiprocessing.get_context("fork").Process(target=command)
    child.start()
    child.join()
    return child.exitcode


def cell_in(folder: Path, fault: Fault) -> CellResult:
    safety = load_results(sorted(folder.glob("*.jsonl"))).safety
    (cell,) = (cell for cell in safety.cells if cell.fault is fault)
    return cell


def measured_cell(options: argparse.Namespace, strategy: str, name: str) -> CellResult:
    """Return a cell of the table, running its searches unless an earlier run left their results.

    The cell's folder gets its final name only when every search has ended, so that a later run never
    reads half a cell.
    """
    column, folder = COLUMNS[name], options.out / f"{strategy}.{name}"
    if not folder.exists():
        print(f"{strategy}: {name}", file=sys.stderr, flush=True)
        resolve(strategy)
        partial = options.out / f"{folder.name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        for number, flags in enumerate(column.searches, 1):
            status = durabench(
                *("crash", f"--strategy={strategy}"),
                *(f"--fault={column.fault}", f"--size={options.size}", *flags.split()),
                f"--out={partial.absolute() / str(number)}.jsonl",
                log=partial / "log.txt",
                # With no directory named, the verdict is about the library and not about this disk.
                cwd=options.dir,
            )
            # An unsafe or an unknown cell belongs in the table, and is no error.
            if status not in VERDICT_STATUSES or not (partial / f"{number}.jsonl").exists():
                raise BadInputError((partial / "log.txt").read_text(errors="replace").strip())
            cell = cell_in(partial, column.fault)
            if not all(search.file.complete for search in cell.searches):
                raise BadInputError(f"The search did not end well. See {partial / 'log.txt'}.")
            if cell.verdict is not Verdict.INTACT:
                break
        if not cell.verdict.tested:
            return cell  # The folder stays partial, so that a later run tries this cell again.
        partial.rename(folder)
    return cell_in(folder, column.fault)


def entry(cell: CellResult) -> str:
    if cell.verdict is not Verdict.INTACT:
        return verdict_words(cell)
    tried = sum(search.tried for search in cell.searches)
    total = sum(search.total for search in cell.searches)
    return f"{verdict_words(cell)} ({tried} of {total})"


def page(cells: Cells, strategies: list[str], columns: list[str]) -> str:
    rows = [["Strategy", *(COLUMNS[column].title for column in columns)]]
    rows += [[f"`{name}`", *(entry(cells[name, c]) for c in columns)] for name in strategies]
    lines = markdown(rows)
    machines = [cell.searches[0].file.run.machine for cell in cells.values()]
    versions = sorted({pair for machine in machines for pair in machine.libraries.items()})
    listed = ", ".join(f"{name} {version}" for name, version in versions)
    lines += ["", f"{machines[0].system} {machines[0].kernel}; {listed}.", ""]
    causes = [["Strategy", "Cells", "Likely cause", "Replay the first"]]
    for (name, cause), alike in by_cause(cells).items():
        command = f'`make safety-table ARGS="{name} {alike[0]}"`'
        causes.append([f"`{name}`", ", ".join(alike), cause.replace("|", "\\|"), command])
    return "\n".join(lines + markdown(causes)) + "\n"


def markdown(rows: list[list[str]]) -> list[str]:
    headers, *body = rows
    return [f"| {' | '.join(row)} |" for row in [headers, ["---"] * len(headers), *body]]


def by_cause(cells: Cells) -> dict[tuple[str, str], list[str]]:
    """Return, for each strategy and reason, the columns in which it failed or is unknown."""
    found = defaultdict(list)
    for (name, column), cell in cells.items():
        for reason in reasons(cell):
            found[name, reason].append(column)
    return found


def reasons(cell: CellResult) -> list[str]:
    """Say why a cell is not safe: the cause of its worst failure, or else its gaps."""
    if not cell.verdict.unsafe:
        return [gap.message for gap in cell.gaps]
    worst = failures(cell)[0]
    return [worst.cause.explanation if worst.cause else worst.outcome.detail]


def replay(cell: CellResult) -> int:
    for failure in failures(cell):
        if failure.replayable:
            return durabench("replay", str(failure.search.file.path), failure.outcome.id) or 0
    print("This search kept no unsafe state to replay.")
    return 0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strategy", nargs="?", choices=STRATEGIES, help="only this row")
    parser.add_argument("column", nargs="?", choices=COLUMNS, help="only this cell, and replay it")
    parser.add_argument("--dir", type=Path, default=Path(), help="where to crash them")
    parser.add_argument("--size", default="1MiB", help="the bank's size")
    parser.add_argument(
        "--out",
        type=Path,
        help="the folder for results, a new one in results/ by default; "
        "cells that it already holds are not measured again",
    )
    options = parser.parse_args()
    if not options.dir.is_dir():
        parser.error(f"{options.dir} is not a directory")
    try:
        (options.out or Path("results")).mkdir(parents=True, exist_ok=True)
        options.out = options.out or Path(
            os.path.relpath(tempfile.mkdtemp(prefix="safety-", dir="results"))
        )
    except OSError as error:
        parser.error(f"cannot make {error.filename}: {error.strerror}. Name a folder with --out")
    return options


def main() -> int:
    options = parse_options()
    strategies = [options.strategy] if options.strategy else STRATEGIES
    columns = [options.column] if options.column else list(COLUMNS)
    # These are imported once here, so that no fork has to import them again.
    for module in ("cli.running", "report.render.terminal", "runs.planning"):
        importlib.import_module(f"durabench.{module}")
    try:
        stage_elsewhere(options.dir)
        cells = {(name, c): measured_cell(options, name, c) for name in strategies for c in columns}
    except BadInputError as error:
        print(error, file=sys.stderr)
        return BAD_INPUT_STATUS
    except KeyboardInterrupt:
        print(f"Interrupted. To go on from here, add: --out {options.out}", file=sys.stderr)
        return INTERRUPTED_STATUS
    text = page(cells, strategies, columns)
    print(text, flush=True)
    if not options.strategy:
        (options.out / "table.md").write_text(text, encoding="utf-8")
        print(f"Written to {options.out / 'table.md'}")
    if any(not cell.verdict.tested for cell in cells.values()):
        return Level.UNKNOWN.exit_status
    return replay(cells[options.strategy, options.column]) if options.column else 0


if __name__ == "__main__":
    sys.exit(main())
