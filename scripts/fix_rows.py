"""Measures the rows of the safety table that hold a one-line fix.

One failure settles a cell of a library as it comes. A pass needs every search of ``durabench crash``
with no limit set, so the cells of a fix share those long runs.
"""

import subprocess
import sys
from pathlib import Path

from durabench.records.cells import Level, SearchResult
from durabench.records.errors import BadInputError
from durabench.records.verdicts import EngineName, Fault, worst
from durabench.report.analysis.timings import timed_strategies
from durabench.report.load.results import load_results

SUFFIX = "+durable"
TIME = "time"
UNKNOWN = "unknown"
_TIMED = ("--size=512MiB", "--rounds=5", "--fault=none")
#: With no flags, ``crash`` cuts the power under ext4 and in the model. These take a run of their own.
_IMAGES = ("xfs", "btrfs")


def entry(fix: str, column: str, size: str, directory: Path, out: Path) -> str:
    """Return the words of one cell. A run that is already in ``out`` is not made again."""
    if column == TIME:
        stock = fix.removesuffix(SUFFIX)
        arguments = ["run", f"--strategy={stock}", f"--strategy={fix}", *_TIMED]
        timed = timed_strategies(load_results([_run(arguments, directory, out / f"{fix}.time")]))
        stall_s = {timings.row.strategy: timings.median_s("stall_s") for timings in timed}
        return f"{stall_s[fix] / stall_s[stock]:.1f} ({stall_s[fix]:.2f} s, {stall_s[stock]:.2f} s)"
    arguments, name = ["crash", f"--strategy={fix}", f"--size={size}"], "default"
    if column in _IMAGES:
        arguments, name = [*arguments, "--fault=power-cut", f"--fs={column}"], column
    cells = load_results([_run(arguments, directory, out / f"{fix}.{size}.{name}")]).safety.cells
    fault = Fault(column) if column in (Fault.KILL, Fault.IO_ERROR) else Fault.POWER_CUT
    (cell,) = (cell for cell in cells if cell.fault is fault)
    searches = [search for search in cell.searches if _belongs(search, column)]
    if searches and (verdict := worst(search.verdict for search in searches)).unsafe:
        return verdict
    if searches and cell.level is Level.SAFE:
        return f"**{cell.verdict}** ({sum(search.tried for search in searches):,})"
    return UNKNOWN


def _belongs(search: SearchResult, column: str) -> bool:
    if column in (Fault.KILL, Fault.IO_ERROR):
        return True
    if column == EngineName.MODEL:
        return search.engine is EngineName.MODEL
    return search.engine is EngineName.BLOCK and search.outcomes[0].filesystem == column


def _run(arguments: list[str], directory: Path, stem: Path) -> Path:
    """Run durabench, and return its result. That gets its name only once the run has ended."""
    result, partial, log = (
        Path(f"{stem.absolute()}{end}") for end in (".jsonl", ".partial.jsonl", ".log")
    )
    if not result.exists():
        print(f"durabench {' '.join(arguments)}", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", "durabench", *arguments, f"--out={partial}"]
        with log.open("wb") as file:
            done = subprocess.run(command, cwd=directory, stdout=file, stderr=file, check=False)
        if done.returncode not in {level.exit_status for level in Level} or not partial.exists():
            raise BadInputError(f"A run did not end well. See {log}.")
        partial.rename(result)
    return result
