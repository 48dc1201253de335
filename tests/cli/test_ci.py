"""The commands in a CI workspace, where the same flags are used again and a job may be killed."""

import subprocess
import sys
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
from tests.support.commands import UNSURVEYED, environment, records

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
    (failure,) = (o for o in records("r.jsonl", Outcome) if o.smallest)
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


@pytest.mark.parametrize("fail_fast", [True, False])
def test_fail_fast_tries_nothing_after_a_failure(tmp_path, fail_fast):
    strategies = ["--strategy", "overwrite", "--strategy", "rename", "--max-states", "4"]
    flags = ["--out", "r.jsonl", "--junit", "r.xml", *(["--fail-fast"] if fail_fast else [])]
    assert status(*KILLS, *strategies, *flags) == 1
    kills = [outcome for outcome in records("r.jsonl", Outcome) if outcome.fault == "kill"]
    first_failure_shrunk = next(outcome for outcome in kills if outcome.smallest)
    assert (kills[-1] == first_failure_shrunk) == fail_fast
    if fail_fast:
        untried = ElementTree.parse("r.xml").find(".//*[@classname='rename on scratch']/error")
        assert "never ran" in untried.get("message")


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
    (tmp_path / "empty.jsonl").touch()
    assert "empty-old1.jsonl" in set_aside(tmp_path / "empty.jsonl")
    (tmp_path / "r.html").write_text("its page")
    (tmp_path / "r-old1.recordings").mkdir()
    assert "r-old2.jsonl" in set_aside(path)
    assert (tmp_path / "r-old2.html").read_text() == "its page"


def test_the_recordings_of_a_result_with_another_suffix_stay_with_it(tmp_path):
    with result_file(tmp_path / "r.jsonl", canned.run()):
        (tmp_path / "r.recordings").mkdir()
    with pytest.raises(BadInputError, match=r"share r\.recordings with r\.jsonl"):
        set_aside(tmp_path / "r.json")
    (tmp_path / "r.jsonl").unlink()
    assert "r-old1.recordings" in set_aside(tmp_path / "r.json")


def test_junit_is_not_green_without_the_failing_records(tmp_path):
    assert status(*KILLS, "--strategy", "overwrite", "--out", "r.jsonl") == 1
    lines = (tmp_path / "r.jsonl").read_text().splitlines(keepends=True)
    for missing in ('"verdict": "lost"', '"fault": "kill", "engine"'):
        kept = [line for line in lines if missing not in line]
        assert len(kept) < len(lines)
        (tmp_path / "cut.jsonl").write_text("".join(kept))
        assert not is_green(junit_xml(load_results(["cut.jsonl"])))


def test_a_result_that_has_lost_any_one_line_is_not_green(tmp_path):
    """A timed save that did not load back has no trial, so only the count of records shows its loss."""
    whole, cut = tmp_path / "r.jsonl", tmp_path / "cut.jsonl"
    with result_file(whole, canned.run(wanted=[])) as writer:
        for record in (canned.DISK, *canned.control("x"), *canned.control("x", size_bytes=1)):
            writer.append(record)
    assert is_green(junit_xml(load_results([whole])))
    lines = whole.read_text().splitlines(keepends=True)
    for lost in range(1, len(lines) - 1):
        cut.write_text("".join(lines[:lost] + lines[lost + 1 :]))
        xml = junit_xml(load_results([cut]))
        assert not is_green(xml)
        assert "Records are missing" in xml


def test_a_report_on_a_missing_result_leaves_no_green_junit_file(tmp_path):
    canned.write(tmp_path / "r.jsonl", [canned.DISK, *canned.control("x")], wanted=[])
    assert status("report", "r.jsonl", "--junit", "r.xml") == 0
    assert is_green((tmp_path / "r.xml").read_text())
    with pytest.raises(BadInputError, match=r"Cannot read gone\.jsonl"):
        status("report", "gone.jsonl", "--junit", "r.xml")
    assert not is_green((tmp_path / "r.xml").read_text())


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
#: The same run without the command around it, and so with its mounts in the open.
IN_THE_OPEN = """
from pathlib import Path

from durabench.runs.execute import execute
from durabench.runs.planning import plan_run
from durabench.runs.request import Request

request = Request(filesystems=["xfs"], size="64KiB", faults=["none"], strategies=["waits:Waits"])
execute(plan_run(request), Path("r.jsonl"))
"""


def kill_on_an_image(command, folder):
    require("xfs")
    (folder / "waits.py").write_text(WAITS_ON_AN_IMAGE)
    with subprocess.Popen(command, env=environment()) as process:
        try:
            while not (folder / "waiting").exists():
                assert process.poll() is None
                time.sleep(0.02)
            assert left_behind(folder)
        finally:
            process.kill()


def wait_until_released(folder):
    deadline_s = time.monotonic() + 30
    while left := left_behind(folder):
        assert time.monotonic() < deadline_s, left
        time.sleep(0.05)


def test_sigkill_while_an_image_is_mounted_leaves_no_mount_and_no_loop_device(tmp_path):
    flags = ["--fs", "xfs", "--size", "64KiB", "--fault", "none", "--strategy", "waits:Waits"]
    try:
        kill_on_an_image([*UNSURVEYED, "run", *flags], tmp_path)
        wait_until_released(tmp_path)
    finally:
        cleared = clear_leftovers(tmp_path)
    assert cleared


@pytest.mark.long
def test_an_image_mounted_in_the_open_outlives_sigkill_until_the_next_run(tmp_path):
    try:
        kill_on_an_image([sys.executable, "-c", IN_THE_OPEN], tmp_path)
        assert any(place.is_relative_to(tmp_path) for place in left_behind(tmp_path))
        assert status(*KILLS, "--strategy", "rename", "--dry-run") == 0
        wait_until_released(tmp_path)
    finally:
        clear_leftovers(tmp_path)
