"""Runs ``durabench crash`` on every mutant, and compares its exit status with the oracle's answer.

Run it as ``make mutation-score``. It exits with 1 unless every harmful mutant is found unsafe and every
harmless one is found safe.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scripts.mutation.mutants import SAVERS, SAVERS_FOLDER, Mutant, mutants_of
from scripts.mutation.oracle import Harm, harm_of

_ANSWERS = {0: "safe", 1: "unsafe", 3: "unknown"}
_LONGEST_CRASH_S = 1800


def crash(mutant: Mutant, folder: Path, flags: Sequence[str] = ()) -> tuple[str, str]:
    """Crash the mutant as a user would. Return durabench's answer, and all that it printed."""
    shutil.copy(SAVERS_FOLDER / "disk.py", folder)
    (folder / "mutant.py").write_text(mutant.source)
    command = [sys.executable, "-m", "durabench", "crash", "--strategy", "mutant:Saver"]
    ended = subprocess.run(
        [*command, "--size", "64KiB", "--fail-fast", *flags],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=_LONGEST_CRASH_S,
        check=False,
    )
    return _ANSWERS.get(ended.returncode, f"status {ended.returncode}"), ended.stdout


def _trial(mutant: Mutant) -> tuple[Harm | None, str, str]:
    with tempfile.TemporaryDirectory() as folder:
        return harm_of(mutant.source), *crash(mutant, Path(folder))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="try only the mutants whose names hold one of these"
    )
    words = parser.parse_args().words or [""]
    mutants = [m for saver in SAVERS for m in mutants_of(saver) if any(w in str(m) for w in words)]
    tried: Counter[tuple[str, str]] = Counter()
    right: Counter[tuple[str, str]] = Counter()
    # Much of a run is the survey, which uses one core.
    pool = ProcessPoolExecutor(len(os.sched_getaffinity(0)))
    for mutant, (harm, answer, printed) in zip(mutants, pool.map(_trial, mutants), strict=True):
        expected = "unsafe" if harm else "safe"
        tried[mutant.kind, expected] += 1
        right[mutant.kind, expected] += answer == expected
        print(f"{mutant} ({f'fails under {harm}' if harm else 'harmless'}): {answer}", flush=True)
        if answer != expected:
            print(f"WRONG. The mutant and durabench's output follow.\n{mutant.source}\n{printed}")
    print("\n| Change | Harmful, and found unsafe | Harmless, and found safe |\n|---|---|---|")
    for kind in dict.fromkeys(mutant.kind for mutant in mutants):
        cells = (f"{right[kind, truth]} of {tried[kind, truth]}" for truth in ("unsafe", "safe"))
        print(f"| {kind} | {' | '.join(cells)} |")
    return 0 if mutants and right.total() == tried.total() else 1


if __name__ == "__main__":
    sys.exit(main())
