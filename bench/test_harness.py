"""Holds the harness to its own costs: its memory, its time apart from the saves, and its estimate.

pytest bench/test_harness.py --benchmark-only -m targets
"""

import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from durabench.records.result_reader import read_result
from durabench.records.schema import End, Timing
from durabench.records.sizes import GIB, MIB, parse_duration

pytestmark = pytest.mark.targets

#: The default run may take this many times its timed saves and loads, and this long for searches.
TIMES_TIMED, SEARCHES_S = 1.5, 180
ESTIMATE_ERROR = 0.25


def _tree_bytes(process):
    """Pages that forked processes share count once."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def _run(directory, out, strategy, size_bytes):
    """Of a round and a kill: the peak memory, and the seconds apart from the timed save.

    Those are given for the whole command, and for the part between its start-up and its report.
    """
    flags = f"--size {size_bytes} --strategy {strategy} --rounds 1 --fault kill --max-states 1"
    command = [sys.executable, "-m", "durabench", "run", directory, "--out", out, *flags.split()]
    peak_bytes, started_s = 0, time.monotonic()
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, _tree_bytes(process))
            time.sleep(0.1)
    command_s = time.monotonic() - started_s
    records = list(read_result(out))
    (timing,) = (record for record in records if isinstance(record, Timing))
    (end,) = (record for record in records if isinstance(record, End))
    return peak_bytes, command_s - timing.durable_s, end.elapsed_s - timing.durable_s


@pytest.mark.parametrize(("strategy", "banks"), [("overwrite", 1), ("overwrite+async", 2)])
def test_peak_memory(benchmark, strategy, banks, durabench_dirs, durabench_size_bytes, tmp_path):
    size_bytes = durabench_size_bytes or 2 * GIB
    arguments = (durabench_dirs[0], tmp_path / "out.jsonl", strategy, size_bytes)
    peak_bytes, *_ = benchmark.pedantic(_run, arguments)
    benchmark.extra_info["peak_gib"] = peak_bytes / GIB
    assert banks * size_bytes < peak_bytes <= banks * size_bytes + GIB


def test_overhead_does_not_grow_with_size(benchmark, durabench_dirs, tmp_path):
    def s_per_gib(size_bytes):
        out = tmp_path / f"{size_bytes}.jsonl"
        _, *times_s = _run(durabench_dirs[0], out, "overwrite", size_bytes)
        return [time_s / size_bytes * GIB for time_s in times_s]

    small, large = benchmark.pedantic(lambda: (s_per_gib(400 * MIB), s_per_gib(4 * GIB)))
    benchmark.extra_info.update({"s_per_gib_at_400_mib": small, "s_per_gib_at_4_gib": large})
    assert large[0] <= small[0]


def test_default_run(benchmark, durabench_dirs, tmp_path, capsys):
    out = tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "durabench", "run", durabench_dirs[0], "--out", out]

    def run():
        started_s = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True, timeout=3600)
        return done, time.monotonic() - started_s

    done, command_s = benchmark.pedantic(run)
    assert done.returncode == 0, done.stderr
    *records, end = read_result(out)
    timings = [record for record in records if isinstance(record, Timing)]
    timed_s = sum(timing.durable_s + timing.restore_s for timing in timings)
    stated = re.search(r"and about (\d+ \w+) if", " ".join(done.stderr.split()))[1]
    figures = {
        "command_s": command_s,
        "timed_s": timed_s,
        "allowed_s": TIMES_TIMED * timed_s + SEARCHES_S,
        "estimate_before_the_start_s": parse_duration(stated),
        "estimate_after_the_first_round_s": end.estimated_s,
        "rounds": dict(Counter(timing.strategy for timing in timings)),
        "still_open": done.stdout.count("Still open"),
    }
    benchmark.extra_info.update(figures)
    with capsys.disabled():
        print("", *(f"{name}: {value}" for name, value in figures.items()), sep="\n")
    assert command_s <= figures["allowed_s"]
    assert command_s == pytest.approx(end.estimated_s, rel=ESTIMATE_ERROR)
    assert command_s == pytest.approx(figures["estimate_before_the_start_s"], rel=ESTIMATE_ERROR)
