"""What the commands say when the evidence does not bear a pass, each beside a run in which it does."""

import re
import shlex
import signal
import subprocess
import time
from xml.etree import ElementTree

import pytest

from durabench.records.schema import Outcome
from tests.engines.block.subjects import require
from tests.storage.targets import made_target
from tests.support.commands import DURABENCH, durabench, environment, public_directory, records
from tests.support.limited_fuse import limited_filesystem

CUTS = ("--fault", "power-cut", "--size", "16KiB")


def crash(cwd, strategy, *flags):
    return durabench("crash", "--strategy", strategy, *flags, cwd=cwd, surveyed=False)


def settling_command(done):
    """The words of the command that the summary prints under the first unknown."""
    found = re.search(r"settle it\n.*?^ +durabench (.*?)$", done.stdout, re.DOTALL | re.MULTILINE)
    return shlex.split(found[1])


def test_a_limit_that_leaves_out_a_flush_is_unknown_and_its_command_settles_it(tmp_path):
    done = crash(tmp_path, "durable", *CUTS, "--max-states", 1, "--junit", "r.xml")
    assert done.returncode == 3, done.stdout
    error = ElementTree.parse(tmp_path / "r.xml").find(".//error")
    assert "states of its bound, and a pass needs them all" in error.get("message")
    assert durabench(*settling_command(done), cwd=tmp_path, surveyed=False).returncode == 0


@pytest.mark.long
def test_a_limit_that_covers_the_bound_allows_a_pass(tmp_path):
    assert crash(tmp_path, "durable", *CUTS, "--max-states", 250).returncode == 0


def test_a_hole_that_one_filesystem_never_leaves_still_bars_a_pass(tmp_path):
    require()
    name = "new-file+fsync+dirsync"
    assert crash(tmp_path, name, *CUTS, "--fs", "ext4").returncode == 3
    assert crash(tmp_path, name, *CUTS, "--fs", "ext4", "--format", "numpy").returncode == 0


@pytest.mark.long
def test_the_models_second_opinion_is_given_at_any_size(tmp_path):
    require()
    flags = ("--fault", "power-cut", "--size", "65MiB", "--max-states", 6, "--out", "r.jsonl")
    done = crash(tmp_path, "buggy:NeverFlushesItsDirectory", *flags)
    failed = {o.engine for o in records(tmp_path / "r.jsonl", Outcome) if o.verdict.unsafe}
    assert (done.returncode, failed) == (1, {"model"})


def test_a_second_opinion_that_cannot_be_given_is_unknown(tmp_path):
    require()
    done = crash(tmp_path, "unfollowed:MakesAPipe", *CUTS)
    assert (done.returncode, "is a pipe" in done.stdout) == (3, True)
    assert durabench(*settling_command(done), cwd=tmp_path, surveyed=False).returncode == 0


def test_an_audit_gets_the_second_opinion_too(tmp_path):
    """On ext4 the fsync of a new file also keeps its name, which POSIX does not promise."""
    require()
    commands = ("--run", "echo new > {dir}/f && sync {dir}/f && echo saved")
    commands += ("--check", "grep -qx new {dir}/f || ! grep -q saved {output}")
    assert durabench("audit", *commands, "--fs", "ext4", cwd=tmp_path).returncode == 0
    assert durabench("audit", *commands, cwd=tmp_path).returncode == 1


def test_memory_is_unknown_only_when_it_is_asked_about():
    with public_directory("/dev/shm") as memory:
        asked, alone = crash(memory, "durable", ".", *CUTS), crash(memory, "durable", *CUTS)
    assert (asked.returncode, "lives in memory" in asked.stdout) == (3, True)
    assert (alone.returncode, "judges the saver alone" in alone.stdout) == (0, True)


def test_nothing_local_is_evidence_about_a_fuse_mount(tmp_path):
    name = "marker+fsync+dirsync"
    with limited_filesystem(tmp_path, refuse=()) as mount:
        modelled = crash(tmp_path, name, mount, *CUTS)
        on_an_image = crash(tmp_path, name, mount, *CUTS, "--fs", "ext4")
    assert (modelled.returncode, on_an_image.returncode) == (3, 3), on_an_image.stdout
    assert f"durabench plug write {mount} --strategy {name} > plug.log" in modelled.stdout
    assert "The model engine is no evidence about fuse" in modelled.stdout


def test_the_limits_of_a_mount_that_nobody_asked_about_decide_nothing(tmp_path):
    flags = ("--fault", "none", "--size", "16KiB", "--out", tmp_path / "r.jsonl")
    with limited_filesystem(tmp_path, refuse=("rename",)) as mount:
        assert crash(mount, "durable", *flags).returncode == 0


@pytest.mark.parametrize(
    ("engine", "without_journal"), [("model", 3), pytest.param("block", 1, marks=pytest.mark.long)]
)
def test_the_model_is_no_evidence_about_a_filesystem_without_a_journal(
    tmp_path, engine, without_journal
):
    def status(name, mkfs):
        (tmp_path / name).mkdir()
        with made_target(tmp_path / name, "ext4", mkfs) as target:
            return crash(tmp_path, "durable", target, *CUTS, "--engine", engine).returncode

    assert status("bare", "-O ^has_journal") == without_journal
    assert status("journalled", "") == 0


@pytest.mark.parametrize("junit", ["missing/file/r.xml", "r.jsonl", "."])
def test_a_bad_junit_path_is_refused_before_the_search(tmp_path, junit):
    (tmp_path / "missing").touch()
    done = crash(tmp_path, "overwrite", *CUTS, "--junit", junit, "--out", "r.jsonl")
    assert (done.returncode, (tmp_path / "r.jsonl").exists()) == (2, False)


def test_an_interrupted_run_still_writes_junit_and_it_is_not_green(tmp_path):
    out = tmp_path / "r.jsonl"
    command = [*DURABENCH, "crash", "--strategy", "durable", "--junit", "r.xml", "--out", out]
    with subprocess.Popen(command, cwd=tmp_path, env=environment()) as process:
        while process.poll() is None and not (
            out.exists() and '"kill", "engine"' in out.read_text()
        ):
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
    root = ElementTree.parse(tmp_path / "r.xml").getroot()
    assert {case.get("name") for case in root.iterfind(".//testcase[error]")} >= {
        "power-cut",
        "finished",
    }


def test_a_class_that_keeps_five_is_timed_with_its_deletion(tmp_path):
    flags = ("--strategy", "buggy:KeepsFive", "--size", "40MiB", "--crash-size", "16KiB")
    flags += ("--rounds", 1, "--fault", "none")
    done = durabench("run", *flags, cwd=tmp_path, surveyed=False, DELETIONS=str(tmp_path / "log"))
    assert done.returncode == 0, done.stderr
    assert 6 * 40 < int(re.search(r"(\d+)\.?\d* MiB of disk", done.stderr)[1]) < 7 * 40
    full_size = [size for size in map(int, (tmp_path / "log").read_text().split()) if size > 2**22]
    assert len(full_size) == 1


def test_bad_input_leaves_no_earlier_runs_junit_to_be_taken_for_this_ones(tmp_path):
    (tmp_path / "r.xml").write_text('<testsuites errors="0"/>')
    assert crash(tmp_path, "nonsense", "--junit", "r.xml").returncode == 2
    assert ElementTree.parse(tmp_path / "r.xml").getroot().get("errors") == "1"


@pytest.mark.long
def test_the_settling_command_keeps_the_name_and_label_so_that_the_results_merge(tmp_path):
    flags = ("--fault", "kill", "--size", "16KiB", "--label", "A", "--max-states", 1)
    words = settling_command(crash(tmp_path, "durable", "nvme=.", *flags, "--out", "a.jsonl"))
    words = [word.replace("=DIR", "=.") for word in words]
    assert durabench(*words, "--out", "b.jsonl", cwd=tmp_path, surveyed=False).returncode == 0
    assert "Safe. " in durabench("report", "a.jsonl", "b.jsonl", cwd=tmp_path).stdout
