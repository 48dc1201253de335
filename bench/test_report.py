"""How long every form of the report takes over 100,000 crash states."""

import math
import subprocess
import sys

import pytest

from tests.report import canned

STATES = 100_000
MOST_SECONDS = 20


def crowded_result(path):
    """Write a result of sixty timed rows, with the states spread over their three faults."""
    records = [r for r in canned.crowded() if getattr(r, "fault", "none") == "none"]
    targets = [record for record in records if record.kind == "target"]
    strategies = list(dict.fromkeys(r.strategy for r in records if r.kind == "timing"))
    faults = ("kill", "io-error", "power-cut")
    searches = [(s, fault, target) for s in strategies for fault in faults for target in targets]
    for strategy, fault, target in searches:
        pattern = (
            ["intact"] if "dirsync" in strategy else ["intact", "lost", "corrupt", "rolled-back"]
        )
        verdicts = [pattern[n % len(pattern)] for n in range(math.ceil(STATES / len(searches)))]
        records += canned.search(strategy, fault, verdicts, target=target)
    return canned.write(path, records)


@pytest.mark.targets
def test_a_report_over_100_000_crash_states(benchmark, tmp_path):
    outputs = ["--html", "r.html", "--markdown", "r.md", "--junit", "r.xml", "--csv", "."]
    command = [sys.executable, "-m", "durabench", "report", crowded_result(tmp_path / "r.jsonl")]
    options = {"cwd": tmp_path, "check": True, "capture_output": True, "timeout": 300}
    benchmark.pedantic(subprocess.run, ([*command, *outputs],), options, rounds=3)
    assert (tmp_path / "outcomes.csv").read_text().count("\n") > STATES
    assert benchmark.stats["median"] < MOST_SECONDS
