"""Crashes each strategy on each served mount, and prints the table that docs/network-mounts.md holds.

Exits with 0 whatever the verdicts, or with 3 if a cell is unknown or lacks a control that lost data.
"""

import argparse
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from durabench.records.cells import CellResult, Level
from durabench.records.result_reader import read_result
from durabench.records.result_writer import unused_path
from durabench.records.schema import End
from durabench.records.verdicts import Fault
from durabench.report.analysis.failures import failures
from durabench.report.load.results import load_results

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/network-mounts.md"
TABLE = re.compile(
    r"(?<=<!-- make mount-table writes from here -->\n).*?(?=<!-- to here -->)", re.S
)
MOUNTS = ("sshfs", "s3fs", "rclone", "rclone:vfs-cache-mode=writes", "nfs:sync", "nfs:async")
CONTROL = "scripts.mounts.control:Careless"
#: ``saver`` is left to --strategy, because its searches take about an hour on each object store.
STRATEGIES = ("overwrite", "rename+fsync+dirsync", "marker+fsync+dirsync", "durable")
FAULTS = (Fault.KILL, Fault.CLIENT_LOSS, Fault.LINK_LOSS, Fault.POWER_CUT)
SIZE = "256KiB"
UNKNOWN = "unknown"

#: The cells of one strategy on one mount.
Cells = dict[Fault, CellResult]


def measured(mount: str, strategy: str, out: Path) -> Cells:
    """Run the searches, unless an earlier run has left their whole result in ``out``."""
    result = out.absolute() / (re.sub(r"[^\w+.-]", "_", f"{mount}.{strategy}") + ".jsonl")
    if not (result.exists() and _is_complete(result)):
        command = [sys.executable, "-m", "durabench", "crash", f"--fs={mount}", f"--size={SIZE}"]
        command += [f"--strategy={strategy}", f"--out={result}", *(f"--fault={f}" for f in FAULTS)]
        with result.with_suffix(".log").open("wb") as log:
            subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, check=False)
        print(f"Measured {strategy} on {mount}.", file=sys.stderr)
    if not result.exists():
        return {}
    return {cell.fault: cell for cell in load_results([result]).safety.cells}


def _is_complete(result: Path) -> bool:
    last = read_result(result)[-1]
    return isinstance(last, End) and last.status == "complete"


def entry(cell: CellResult | None, control: CellResult | None) -> str:
    """Return the words for a cell. A pass counts only beside a control that lost data."""
    if cell and cell.verdict.unsafe:
        cause = failures(cell)[0].cause
        blamed = " and ".join(cause.at_fault) if cause and cell is not control else ""
        return f"{cell.verdict} ({blamed})" if blamed else cell.verdict
    if cell and cell.level is Level.SAFE and control and control.verdict.unsafe:
        return f"**{cell.verdict}**"
    return UNKNOWN


def table(found: dict[tuple[str, str], Cells]) -> str:
    strategies = list(dict.fromkeys(strategy for _, strategy in found))
    rows = [["Mount", "Fault", "Control", *(f"`{strategy}`" for strategy in strategies[1:])]]
    rows.append(["---"] * len(rows[0]))
    for mount, fault in product(dict.fromkeys(mount for mount, _ in found), FAULTS):
        cells = [found[mount, strategy].get(fault) for strategy in strategies]
        name = f"`{mount}`" if fault is FAULTS[0] else ""
        rows.append([name, fault, *(entry(cell, cells[0]) for cell in cells)])
    kernel = platform.release().partition("-")[0]
    conditions = f"Measured with a {SIZE.replace('K', ' K')} bank on Linux {kernel}."
    return "\n".join(["", *(f"| {' | '.join(row)} |" for row in rows), "", conditions, "", ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mounts", nargs="*", help="only these values of --fs")
    parser.add_argument("--strategy", action="append", help="only this strategy; repeatable")
    parser.add_argument("--update", action="store_true", help="write the whole table into the page")
    parser.add_argument("--jobs", type=int, default=2, help="how many searches to run at once")
    parser.add_argument(
        "--out",
        type=Path,
        help="a folder of results from which to go on; a new one in results/ by default",
    )
    options = parser.parse_args()
    if options.update and (options.mounts or options.strategy):
        parser.error("--update writes the whole table, so name no mount and no strategy")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    out = options.out or unused_path(Path("results/mounts"))
    out.mkdir(parents=True, exist_ok=True)
    places = list(product(options.mounts or MOUNTS, [CONTROL, *(options.strategy or STRATEGIES)]))
    with ThreadPoolExecutor(options.jobs) as pool:
        cells = pool.map(lambda place: measured(*place, out), places)
        text = table(dict(zip(places, cells, strict=True)))
    print(f"{text}The results and their logs are in {out}.")
    if options.update:
        PAGE.write_text(
            TABLE.sub(lambda _: text, PAGE.read_text(encoding="utf-8")), encoding="utf-8"
        )
    return Level.UNKNOWN.exit_status if UNKNOWN in text else 0


if __name__ == "__main__":
    sys.exit(main())
