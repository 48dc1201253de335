import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from durabench.records.schema import Baseline, End, Note, Run, Target, Timing
from durabench.records.sizes import MIB
from tests.support.commands import (
    DURABENCH,
    ROOT,
    durabench,
    each,
    environment,
    outcomes,
    public_directory,
    records,
    verdict,
)


def test_a_run_on_a_disk_and_a_tmpfs(tmp_path):
    disk, out = tmp_path / "диск 1", tmp_path / "out.jsonl"
    disk.mkdir()
    background = "new-file+fsync+dirsync+async"
    with public_directory("/dev/shm") as memory:
        done = durabench(
            *("run", f"disk={disk}", f"memory={memory}", "--size", "48MiB", "--rounds", 2),
            *each("--strategy", "overwrite", background, "buggy:WrongAtFullSize"),
            *("--fault", "kill", "--max-states", 1, "--out", out),
            cwd=tmp_path,
            surveyed=False,
        )
        assert os.listdir(disk) == os.listdir(memory) == []
    assert done.returncode == 0, done.stderr
    assert "overwrite" in out.with_suffix(".html").read_text()
    assert records(out, Run)[0].machine.dirty_pages
    assert {t.name: t.volatile for t in records(out, Target)}["memory"]
    assert any("memory is in memory" in note.message for note in records(out, Note))
    assert {(b.target, b.round) for b in records(out, Baseline)} == {
        (target, n) for target in ("disk", "memory") for n in (1, 2)
    }

    timings = records(out, Timing)
    assert len(timings) == 8
    for timing in timings:
        assert 0 < timing.stall_s <= timing.ack_s <= timing.durable_s
        assert 0 < sum(timing.phases_s.values()) <= timing.ack_s
        assert timing.peak_disk_bytes >= 48 * MIB * (2 if timing.strategy == background else 1)
        assert (timing.extra_memory_bytes > 40 * MIB) == (timing.strategy == background)
        assert not (timing.restore_cold and timing.target == "memory")
    phases = {timing.strategy: set(timing.phases_s) for timing in timings}
    assert phases == {
        "overwrite": {"write"},
        background: {"snapshot", "write", "file_flush", "directory_flush", "delete"},
    }

    # A save that does not load back is a finding, never a time.
    assert verdict(out, "buggy:WrongAtFullSize", "none") == "corrupt"
    at_full_size = [o for o in outcomes(out, "overwrite", "kill") if o.size_bytes == 48 * MIB]
    assert [outcome.verdict for outcome in at_full_size] == ["lost", "lost"]
    assert verdict(out, background, "kill") == "intact"


def test_images_are_timed_and_labelled_and_a_run_can_be_sustained(tmp_path):
    if os.geteuid() != 0 and not os.environ.get("CI"):
        pytest.skip("Images take root.")
    out = tmp_path / "out.jsonl"
    done = durabench(
        *("run", "here=.", "--size", "8MiB", "--rounds", 1, "--strategy", "durable", "--fs", "XFS"),
        *("--fault", "power-cut", "--max-states", 3, "--sustain", "1s", "--out", out),
        cwd=tmp_path,
        surveyed=False,
    )
    assert done.returncode == 3, done.stderr
    assert [(t.name, t.image) for t in records(out, Target)] == [
        ("here", False),
        ("xfs image on here", True),
    ]
    on_image = [timing for timing in records(out, Timing) if timing.filesystem == "xfs"]
    assert [timing.sustained_at_s is None for timing in on_image][:3] == [True, False, False]
    cuts = [o for o in outcomes(out, "durable", "power-cut") if o.filesystem == "xfs"]
    assert {(outcome.engine, outcome.verdict) for outcome in cuts} == {("block", "intact")}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing"], "does not exist"),
        (["--strategy", "nonsense"], "Unknown strategy"),
        (["--out", "kept.jsonl", "--workload", "quick"], "already exists"),
    ],
)
def test_bad_input_is_one_message_and_status_2(tmp_path, arguments, words):
    (tmp_path / "kept.jsonl").write_text("precious")
    done = durabench("run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_dry_run_states_its_needs_and_leaves_nothing(tmp_path):
    done = durabench("run", "--workload", "llama3-8b", "--size", "64M", "--dry-run", cwd=tmp_path)
    assert done.returncode == 0
    assert all(
        words in done.stdout for words in ("0.0597% of the real size", "of memory", "of disk")
    )
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.long)]
)
def test_an_interrupted_run_cleans_up_and_still_reports(tmp_path, number):
    target, out = tmp_path / "target", tmp_path / "out.jsonl"
    target.mkdir()
    arguments = [
        "run",
        target,
        "--size",
        "32M",
        "--strategy",
        "rename",
        "--rounds",
        "500",
        "--out",
        out,
    ]
    with subprocess.Popen(
        [*DURABENCH, *arguments],
        stderr=subprocess.DEVNULL,
        # A shell has its background jobs ignore SIGINT, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            deadline_s, children = time.monotonic() + 120, []
            while not (children and out.exists() and '"timing"' in out.read_text()):
                assert process.poll() is None
                assert time.monotonic() < deadline_s
                time.sleep(0.05)
                children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert os.listdir(target) == []
    assert not any(child.is_running() for child in children)
    assert records(out, End)[0].status == "interrupted"
    report = durabench("report", out, cwd=tmp_path)
    assert (report.returncode, "rename" in report.stdout) == (0, True)


@pytest.mark.long
def test_the_benchmark_suite_gives_the_eight_cells_and_a_report(tmp_path):
    workload = (ROOT / "workloads/matrix.toml").read_text()
    (tmp_path / "w.toml").write_text(
        f'{workload}faults = ["kill"]\ncrash_budget = "0.001s"\nkills = 0\n'
    )
    done = subprocess.run(
        [
            *(sys.executable, "-m", "pytest", "--benchmark-only", "-p", "no:cacheprovider"),
            *("--durabench-dir", tmp_path, "--durabench-size", "256KiB", "--durabench-rounds", "1"),
            *(
                "--durabench-workload",
                tmp_path / "w.toml",
                "--durabench-out",
                tmp_path / "out.jsonl",
            ),
            *(f"--benchmark-json={tmp_path}/bench.json", "-k", "test_save and not durable"),
        ],
        cwd=ROOT,
        env={k: v for k, v in environment().items() if not k.startswith("PYTEST_")},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout
    infos = [
        b["extra_info"] for b in json.loads((tmp_path / "bench.json").read_text())["benchmarks"]
    ]
    kills = {info["strategy"]: info["recovery"]["kill"] for info in infos if "recovery" in info}
    assert len(kills) == len(records(tmp_path / "out.jsonl", Timing)) == 9
    assert all(
        kill == ("lost" if "overwrite" in name else "intact") for name, kill in kills.items()
    )
    assert durabench("report", "bench.json", "--csv", "csv", cwd=tmp_path).returncode == 0
    assert len((tmp_path / "csv/timings.csv").read_text().splitlines()) == 1 + 9


@pytest.mark.long
def test_an_interrupted_benchmark_suite_does_not_pass_for_complete(tmp_path):
    out = tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "pytest", "--benchmark-only", "-p", "no:cacheprovider"]
    command += ["--durabench-dir", tmp_path, "--durabench-size", "256KiB", "--durabench-out", out]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={k: v for k, v in environment().items() if not k.startswith("PYTEST_")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (out.exists() and '"timing"' in out.read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert records(out, End)[0].status == "interrupted"
    assert not list(tmp_path.glob(".durabench-*"))
