"""The commands in a CI workspace, where the same flags are used again and a job may be killed."""

import subprocess
import time
from xml.etree import ElementTree

import pytest

from durabench.cli.app import build
from durabench.records.errors import BadInputError
from durabench.records.result_writer import result_file, set_aside
from durabench.records.schema import Outcome
from durabench.report.load.results import load_results
from durabench.report.render.junit import junit_xml
from durabench.system.scratch.folders import clear_leftovers
from tests.engines.block.subjects import left_behind, require
from tests.report import canned
from tests.support.commands import DURABENCH, environment, records

KILLS = ["crash", "--fault", "kill", "--engine", "model", "--size", "16KiB"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def status(*words):
    return build()(list(words), standalone_mode=False) or 0


def is_green(xml):
    root = ElementTree.fromstring(xml)
    return (root.get("failures"), root.get("errors")) == ("0", "0")


def test_an_earlier_result_is_moved_aside_and_can_still_be_replayed(tmp_path):
    words = [*KILLS, "--fail-fast", "--out", "r.jsonl", "--junit", "r.xml", "--strategy"]
    assert status(*words, "overwrite") == 1
    first = (tmp_path / "r.jsonl").read_bytes()
    (failure,) = (o for o in records("r.jsonl", Outcome) if o.verdict.unsafe)
    assert status(*words, "overwrite", "--dry-run") == 0
    assert (tmp_path / "r.jsonl").read_bytes() == first

    assert status(*words, "rename") == 0
    assert is_green((tmp_path / "r.xml").read_text())
    assert (tmp_path / "r-old1.jsonl").read_bytes() == first
    assert status("replay", "r-old1.jsonl", failure.id) == 0

    # A run that never starts leaves neither of the last run's files to be taken for its own.
    with pytest.raises(BadInputError):
        status(*words, "nonsense")
    assert not is_green((tmp_path / "r.xml").read_text())
    assert sorted(path.name for path in tmp_path.glob("*.jsonl")) == [
        "r-old1.jsonl",
        "r-old2.jsonl",
    ]


def test_out_may_name_a_directory(tmp_path):
    for out in ("new/", "new"):
        assert status(*KILLS, "--strategy", "rename", "--max-states", "1", "--out", out) == 3
    assert len(list(tmp_path.glob("new/crash-*.jsonl"))) == 2


def test_only_a_result_whose_run_has_ended_is_moved(tmp_path):
    path, link, other = tmp_path / "r.jsonl", tmp_path / "link.jsonl", tmp_path / "other.jsonl"
    with result_file(path, canned.run()), pytest.raises(BadInputError, match="still writing"):
        set_aside(path)
    link.symlink_to(path)
    other.write_text("precious")
    for refused in (link, other):
        with pytest.raises(BadInputError, match="already exists"):
            set_aside(refused)
    with pytest.raises(BadInputError, match="already exists"), result_file(path, canned.run()):
        pass
    (tmp_path / "r.html").write_text("its page")
    (tmp_path / "r-old1.recordings").mkdir()
    assert "r-old2.jsonl" in set_aside(path)
    assert (tmp_path / "r-old2.html").read_text() == "its page"


def test_junit_is_not_green_without_the_failing_records(tmp_path):
    assert status(*KILLS, "--strategy", "overwrite", "--out", "r.jsonl") == 1
    lines = (tmp_path / "r.jsonl").read_text().splitlines(keepends=True)
    for missing in ('"verdict": "lost"', '"fault": "kill", "engine"'):
        kept = [line for line in lines if missing not in line]
        assert len(kept) < len(lines)
        (tmp_path / "cut.jsonl").write_text("".join(kept))
        assert not is_green(junit_xml(load_results(["cut.jsonl"])))


def test_the_junit_file_is_red_while_the_run_goes_on(tmp_path):
    """That file is what a SIGKILL leaves."""
    (tmp_path / "r.xml").write_text('<testsuites failures="0" errors="0"/>')
    run = f"echo new > {{dir}}/f; cp {tmp_path}/r.xml {tmp_path}/meanwhile.xml"
    words = ["audit", "--run", run, "--check", "test -d {dir}", "--engine", "model"]
    assert status(*words, "--fail-fast", "--junit", "r.xml") == 0
    assert not is_green((tmp_path / "meanwhile.xml").read_text())
    assert is_green((tmp_path / "r.xml").read_text())


WAITS_ON_AN_IMAGE = """
import signal
from pathlib import Path

from buggy import Sound


class Waits(Sound):
    def save(self, state, step):
        if "mount" in self.directory.parts:
            Path("waiting").touch()
            signal.pause()
        super().save(state, step)
"""


def test_sigkill_while_an_image_is_mounted_leaves_no_mount_and_no_loop_device(tmp_path):
    require("xfs")
    (tmp_path / "waits.py").write_text(WAITS_ON_AN_IMAGE)
    flags = ["--fs", "xfs", "--size", "64KiB", "--fault", "none", "--strategy", "waits:Waits"]
    with subprocess.Popen([*DURABENCH, "run", *flags], env=environment()) as process:
        try:
            while not (tmp_path / "waiting").exists():
                assert process.poll() is None
                time.sleep(0.02)
            assert left_behind(tmp_path)
        finally:
            process.kill()
    try:
        deadline_s = time.monotonic() + 30
        while left := left_behind(tmp_path):
            assert time.monotonic() < deadline_s, left
            time.sleep(0.05)
    finally:
        assert clear_leftovers(tmp_path)
