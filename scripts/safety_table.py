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
from durabench.records.cells import CellResult
from durabench.records.errors import BadInputError
from durabench.records.verdicts import Fault, Verdict
from durabench.report.analysis.failures import failures
from durabench.report.labels import verdict_words
from durabench.report.load.results import load_results
from durabench.strategies.libraries import LIBRARIES
from durabench.strategies.registry import resolve

STRATEGIES = [name for name in LIBRARIES if name != "safetensors"]


@dataclass(frozen=True)
class Column:
    title: str
    fault: Fault
    #: The flags of each search. A cell gets the next one only while it is still intact.
    searches: tuple[str, ...]


def power_cut(title: str, flag: str) -> Column:
    searches = (f"{flag} --max-states=15", f"{flag} --max-states=150 --seed=1")
    return Column(f"Power cut, {title}", Fault.POWER_CUT, searches)


COLUMNS = {
    # By default, the model kills at every call that is not amid a run of writes.
    "kill": Column("Kill", Fault.KILL, ("--engine=live --max-states=12", "--engine=model")),
    "io-error": Column("I/O error", Fault.IO_ERROR, ("--max-states=30",)),
    "ext4": power_cut("ext4", "--fs=ext4"),
    "xfs": power_cut("XFS", "--fs=xfs"),
    "btrfs": power_cut("btrfs", "--fs=btrfs"),
    "model": power_cut("model", "--engine=model"),
}

Cells = dict[tuple[str, str], CellResult]


def stage_elsewhere(directory: Path) -> None:
    """``TMPDIR`` on another filesystem, as it is for checkpoints on a network or a data disk."""
    for folder in (tempfile.gettempdir(), "/dev/shm"):
        if os.access(folder, os.W_OK) and os.stat(folder).st_dev != directory.stat().st_dev:
            os.environ["TMPDIR"] = tempfile.tempdir = folder
            return
    raise BadInputError(f"Set TMPDIR to a folder on another filesystem than that of {directory}.")


def durabench(*arguments: str, log: Path | None = None, cwd: Path = Path()) -> int | None:
    """The command, in a fork: importing a library anew would take longer than most searches."""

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


def finding_in(folder: Path, fault: Fault) -> CellResult:
    safety = load_results(sorted(folder.glob("*.jsonl"))).safety
    (finding,) = (finding for finding in safety.cells if finding.fault is fault)
    return finding


def cell(options: argparse.Namespace, strategy: str, name: str) -> CellResult:
    """Its folder gets its name once every search has ended, so half a cell is never read."""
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
            # An unsafe or an untested cell is a finding.
            if status not in (0, 1, 3) or not (partial / f"{number}.jsonl").exists():
                raise BadInputError((partial / "log.txt").read_text(errors="replace").strip())
            finding = finding_in(partial, column.fault)
            if not all(search.source.complete for search in finding.searches):
                raise BadInputError(f"The search did not end well. See {partial / 'log.txt'}.")
            if finding.verdict is not Verdict.INTACT:
                break
        if not finding.verdict.tested:
            return finding  # Left partial, so that a run which can test it does.
        partial.rename(folder)
    return finding_in(folder, column.fault)


def entry(finding: CellResult) -> str:
    if finding.verdict is not Verdict.INTACT:
        return verdict_words(finding)
    tried = sum(search.tried for search in finding.searches)
    return (
        f"{verdict_words(finding)} ({tried} of {sum(search.total for search in finding.searches)})"
    )


def page(cells: Cells, strategies: list[str], columns: list[str]) -> str:
    rows = [["Strategy", *(COLUMNS[column].title for column in columns)]]
    rows.append(["---"] * len(rows[0]))
    rows += [[f"`{name}`", *(entry(cells[name, c]) for c in columns)] for name in strategies]
    lines = markdown(rows)
    machines = [finding.searches[0].source.run.machine for finding in cells.values()]
    versions = sorted({pair for machine in machines for pair in machine.libraries.items()})
    listed = ", ".join(f"{name} {version}" for name, version in versions)
    lines += ["", f"{machines[0].system} {machines[0].kernel}; {listed}.", ""]
    causes = [["Strategy", "Cells", "Likely cause", "Replay the first"], ["---"] * 4]
    for (name, cause), alike in by_cause(cells).items():
        command = f'`make safety-table ARGS="{name} {alike[0]}"`'
        causes.append([f"`{name}`", ", ".join(alike), cause.replace("|", "\\|"), command])
    return "\n".join(lines + markdown(causes)) + "\n"


def markdown(rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in rows]


def by_cause(cells: Cells) -> dict[tuple[str, str], list[str]]:
    """The columns in which a strategy failed, or went untested, for each reason."""
    found = defaultdict(list)
    for (name, column), finding in cells.items():
        worst = failures(finding)[:1]
        for cause in [f.cause.explanation if f.cause else f.outcome.detail for f in worst] or [
            gap.message for gap in finding.gaps
        ]:
            found[name, cause].append(column)
    return found


def replay(finding: CellResult) -> int:
    for failure in failures(finding):
        if failure.replayable:
            return durabench("replay", str(failure.search.source.path), failure.outcome.id) or 0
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
    for module in ("cli.running", "report.render.terminal", "runs.planning"):
        importlib.import_module(f"durabench.{module}")
    try:
        stage_elsewhere(options.dir)
        cells = {(name, c): cell(options, name, c) for name in strategies for c in columns}
    except BadInputError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"Interrupted. To go on from here, add: --out {options.out}", file=sys.stderr)
        return 130
    text = page(cells, strategies, columns)
    print(text, flush=True)
    if not options.strategy:
        (options.out / "table.md").write_text(text, encoding="utf-8")
        print(f"Written to {options.out / 'table.md'}")
    if any(not finding.verdict.tested for finding in cells.values()):
        return 3
    return replay(cells[options.strategy, options.column]) if options.column else 0


if __name__ == "__main__":
    sys.exit(main())
