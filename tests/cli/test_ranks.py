import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from durabench.records.schema import Baseline, End, Timing
from durabench.records.sizes import MIB
from tests.support.commands import durabench, each, environment, outcomes, records, verdict

SMALL = ["--size", "2MiB", "--crash-size", "64KiB", "--max-states", "2", "--out", "out.jsonl"]


@contextmanager
def two_nodes(cwd, directories, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with ExitStack() as stack:
        nodes = []
        for node, directory in enumerate(directories):
            (cwd / directory).mkdir(exist_ok=True)
            process = subprocess.Popen(
                [
                    *torchrun,
                    f"--node-rank={node}",
                    "-m",
                    "unsurveyed",
                    "run",
                    directory,
                    *arguments,
                ],
                cwd=cwd,
                env=environment(GLOO_SOCKET_IFNAME="lo"),
                stdout=stack.enter_context((cwd / f"{node}.log").open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(process.wait, 60)
            stack.callback(process.terminate)
            nodes.append(process)
        yield nodes


@pytest.mark.parametrize(
    "directories", [("shared", "shared"), pytest.param(("first", "second"), marks=pytest.mark.long)]
)
def test_two_torchrun_nodes_give_one_result(tmp_path, directories):
    shared, out = directories[0] == directories[1], tmp_path / "out.jsonl"
    arguments = [*SMALL, "--rounds", "1", "--fault", "kill", *each("--strategy", "durable", "dcp")]
    with two_nodes(tmp_path, directories, *arguments) as nodes:
        statuses = [node.wait(250) for node in nodes]
    assert records(out, End)[0].status == "complete", (tmp_path / "0.log").read_text()
    # Where dcp runs it is unsafe, which is a finding. Elsewhere the result is unknown.
    assert statuses == ([0, 0] if shared else [1, 0]), "torchrun turns status 3 into 1"
    timed = {(t.strategy, t.ranks, t.size_bytes) for t in records(out, Timing)}
    assert timed == {(name, 2, 2 * MIB) for name in ["durable", "dcp"][: 1 + shared]}
    assert {baseline.ranks for baseline in records(out, Baseline)} == {2}
    assert verdict(out, "durable", "kill") == "intact"
    assert verdict(out, "dcp", "none") == ("intact" if shared else "unsupported")
    assert not any(os.listdir(tmp_path / directory) for directory in directories)


@pytest.mark.long
def test_a_rank_that_dies_ends_the_run_with_a_clear_error(tmp_path):
    out = tmp_path / "out.jsonl"
    arguments = [*SMALL, "--rounds", "500", "--strategy", "rename"]
    with two_nodes(tmp_path, ("shared", "shared"), *arguments) as (first, second):
        deadline_s = time.monotonic() + 150
        while not (out.exists() and '"timing"' in out.read_text()):
            assert first.poll() is None
            assert time.monotonic() < deadline_s
            time.sleep(0.1)
        psutil.Process(second.pid).children()[0].kill()
        assert first.wait(120) != 0
    assert "Rank 1 died" in (tmp_path / "0.log").read_text()
    assert records(out, End)[0].status == "failed"
    assert os.listdir(tmp_path / "shared") == []


def test_ranks_on_this_host_time_a_background_save(tmp_path):
    arguments = ["--ranks", 3, "--rounds", 1, "--strategy", "durable+async", "--fault", "kill"]
    done = durabench("run", *SMALL, *arguments, cwd=tmp_path, surveyed=False)
    assert done.returncode == 3, done.stderr
    (timing,) = records(tmp_path / "out.jsonl", Timing)
    assert (timing.ranks, timing.size_bytes) == (3, 2 * MIB)
    assert timing.stall_s < timing.ack_s
    assert verdict(tmp_path / "out.jsonl", "durable+async", "kill") == "intact"


def test_killing_one_rank_catches_a_commit_that_waits_for_no_one(tmp_path):
    def check(out, expected, status, *flags):
        done = durabench(
            *("crash", "--ranks", 2, "--size", "64KiB", "--fault", "kill", "--engine", "live"),
            *(*flags, "--out", out, *each("--strategy", *expected)),
            cwd=tmp_path,
            surveyed=False,
        )
        assert {name: verdict(out, name, "kill") for name in expected} == expected
        assert {verdict(out, name, "none") for name in expected} == {"intact"}
        assert done.returncode == status

    # Few states show these bugs, so only a search with no limit is sure to reach one.
    out = tmp_path / "buggy.jsonl"
    check(out, {"buggy:CommitsEarly": "lost", "buggy:NeverCommits": "corrupt"}, 1)
    sound = {"buggy:CommitsAfterAll": "intact", "durable": "intact"}
    check(tmp_path / "sound.jsonl", sound, 3, "--max-states", 10)
    early = [o for o in outcomes(out, "buggy:CommitsEarly", "kill") if o.verdict == "lost"]
    assert any("on rank 1, which alone was killed" in outcome.point for outcome in early)
    assert any("different steps" in o.detail for o in outcomes(out, "buggy:NeverCommits", "kill"))


@pytest.mark.long
def test_a_recording_catches_it_even_if_the_committing_rank_is_the_slower(tmp_path):
    expected = {"buggy:CommitsEarlyButSlowly": "lost", "buggy:CommitsAfterAll": "intact"}
    durabench(
        *("crash", "--ranks", 2, "--size", "16KiB", "--fault", "kill", "--engine", "model"),
        *("--out", "out.jsonl", *each("--strategy", *expected)),
        cwd=tmp_path,
        surveyed=False,
    )
    assert {name: verdict(tmp_path / "out.jsonl", name, "kill") for name in expected} == expected
