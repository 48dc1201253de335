"""Times a library beside its one-line fix, for the last column of the safety table."""

import subprocess
import sys
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.report.analysis.timings import timed_strategies
from durabench.report.load.results import load_results

SUFFIX = "+durable"
SIZE, ROUNDS = "512MiB", 5


def cost(fix: str, directory: Path, out: Path) -> str:
    """Return how long training waits for the fix's save, as a ratio to the library's own."""
    stock, result = fix.removesuffix(SUFFIX), out.absolute() / f"{fix}.time.jsonl"
    if not result.exists():
        partial, log = result.with_suffix(".partial.jsonl"), result.with_suffix(".log")
        partial.unlink(missing_ok=True)
        command = [sys.executable, "-m", "durabench", "run", "--fault=none", f"--out={partial}"]
        command += [
            f"--strategy={stock}",
            f"--strategy={fix}",
            f"--size={SIZE}",
            f"--rounds={ROUNDS}",
        ]
        with log.open("wb") as file:
            done = subprocess.run(command, cwd=directory, stdout=file, stderr=file, check=False)
        if done.returncode:
            raise BadInputError(f"The timing of {fix} did not end well. See {log}.")
        partial.rename(result)
    timed = timed_strategies(load_results([result]))
    stall_s = {timings.row.strategy: timings.median_s("stall_s") for timings in timed}
    return f"{stall_s[fix] / stall_s[stock]:.1f} ({stall_s[fix]:.2f} s, {stall_s[stock]:.2f} s)"
