"""``pytest --benchmark-only``, in an environment that has nothing but the ``bench`` extra."""

import json
import os
import signal
import subprocess
import sysconfig
import time
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path
from xml.etree import ElementTree

import pytest
from packaging.requirements import Requirement

from durabench.records.result_reader import read_result
from durabench.records.results import ResultFile
from tests.support.commands import ROOT

SAVERS = """
import signal
from pathlib import Path

from buggy import Sound


class FailsWhenLarge(Sound):
    def save(self, state, step):
        if sum(tensor.nbytes for tensor in state.values()) > 100_000:
            self.when_large()
        super().save(state, step)

    def when_large(self):
        raise RuntimeError("too large")


class WaitsWhenLarge(FailsWhenLarge):
    def when_large(self):
        Path(__file__).with_name("waiting").touch()
        signal.pause()
"""


def with_dependencies(requirements):
    """Return the installed distributions that pip would have fetched for these requirements."""
    found, waiting = {}, [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, asked_by = waiting.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": asked_by}):
            continue
        installed = distribution(requirement.name)
        for extra in ("", *requirement.extras):
            if (installed.name, extra) not in found:
                found[installed.name, extra] = installed
                waiting += [(Requirement(text), extra) for text in installed.requires or []]
    return list(found.values())


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The interpreter of a new environment, with links to just what ``durabench[bench]`` installs."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = with_dependencies(project["dependencies"] + project["optional-dependencies"]["bench"])
    prefix = tmp_path_factory.mktemp("bench-only")
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    for installed in [*needed, distribution("durabench")]:
        names = {line.partition(",")[0].partition("/")[0] for line in record_lines(installed)}
        for name in names - {"..", "__pycache__", *os.listdir(packages)}:
            (packages / name).symlink_to(installed.locate_file(name))
    assert not list(packages.glob("*hypothesis*")) + list(packages.glob("pytest_timeout*"))
    return prefix / "bin/python"


def record_lines(installed):
    return installed.read_text("RECORD").splitlines()


def start(python, folder, strategies, *flags):
    """Start the bare command, with options in the form that lets pytest find pyproject.toml."""
    (folder / "savers.py").write_text(SAVERS)
    settings = 'size = "256KiB"\ncrash_size = "16KiB"\nfaults = ["none"]\n'
    (folder / "w.toml").write_text(f"{settings}rounds = 1\nstrategies = {strategies}\n")
    command = [
        *(python, "-m", "pytest", "--benchmark-only", "-p", "no:cacheprovider", "--strict-config"),
        *(f"--durabench-dir={folder}", f"--durabench-workload={folder}/w.toml"),
        *(f"--durabench-out={folder}/out.jsonl", f"--benchmark-json={folder}/bench.json"),
        *(f"--junitxml={folder}/junit.xml", *flags),
    ]
    variables = {name: value for name, value in os.environ.items() if "PYTEST_" not in name}
    variables["PYTHONPATH"] = os.pathsep.join([str(folder), str(ROOT / "tests/support")])
    return subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)


def ended(process):
    with process:
        try:
            printed = process.communicate(timeout=240)[0]
        finally:
            process.kill()
    print(printed)
    return process.returncode, printed


def junit_cases(folder):
    """Return each case's name, with ``failure``, ``error``, ``skipped`` or else ``passed``."""
    cases = list(ElementTree.parse(folder / "junit.xml").iter("testcase"))
    assert all(str(folder) not in f"{case.get('classname')}{case.get('name')}" for case in cases)
    return {
        case.get("name").partition("[")[2].partition("-")[0]: case[0].tag if len(case) else "passed"
        for case in cases
        if case.get("name")
    }


def whole_json(folder):
    """Return the JSON, having checked that the result file can be rebuilt from it."""
    document = json.loads((folder / "bench.json").read_text())
    lines = (folder / "out.jsonl").read_text().splitlines()
    assert document["durabench"] == list(map(json.loads, lines))
    assert read_result(folder / "bench.json") == read_result(folder / "out.jsonl")
    return document


def assert_stopped_early(folder, status):
    assert not any("durabench" in b["extra_info"] for b in whole_json(folder)["benchmarks"])
    assert ResultFile.read(folder / "bench.json").status == status
    assert not list(folder.glob(".durabench-*"))


def test_a_strategy_that_fails_with_no_fault_fails_and_is_in_every_file(python, tmp_path):
    failing = ["buggy:SavesNothing", "buggy:SortsAsText", "savers:FailsWhenLarge"]
    status, printed = ended(start(python, tmp_path, ["rename", *failing], "--rootdir=/"))
    assert status == 1
    assert "3 failed, 1 passed" in printed
    assert "warning" not in printed.lower()
    assert junit_cases(tmp_path) == {"rename": "passed"} | dict.fromkeys(failing, "failure")
    document = whole_json(tmp_path)
    assert {b["fullname"].partition("::")[0] for b in document["benchmarks"]} == {
        "bench/test_saves.py"
    }
    assert (tmp_path / "junit.xml").read_text().count('classname="bench.test_saves"') == 4
    rounds = {b["extra_info"]["strategy"]: b["stats"]["rounds"] for b in document["benchmarks"]}
    assert rounds == {"rename": 1} | dict.fromkeys(failing, 0)
    safety = [b["extra_info"]["safety"] for b in document["benchmarks"]]
    assert safety == ["unknown", "unsafe", "unsafe", "unsafe"]
    assert "too large" in document["benchmarks"][-1]["extra_info"]["failure"]
    kinds = {record["kind"] for record in document["durabench"]}
    assert kinds == {"run", "target", "note", "outcome", "trial", "baseline", "timing", "end"}
    assert ResultFile.read(tmp_path / "bench.json").complete


def test_a_run_that_stops_before_any_timing_replaces_the_earlier_runs_files(python, tmp_path):
    earlier = '{"kind": "run", "format": "durabench"}\n'
    (tmp_path / "out.jsonl").write_text(earlier)
    (tmp_path / "bench.json").write_text("{}")
    assert ended(start(python, tmp_path, ["buggy:SavesNothing", "rename"], "-x"))[0] == 1
    assert (tmp_path / "out-old1.jsonl").read_text() == earlier
    assert len(whole_json(tmp_path)["benchmarks"]) == 1
    assert_stopped_early(tmp_path, "failed")


@pytest.mark.long
def test_a_cancelled_run_is_neither_complete_nor_green(python, tmp_path):
    process = start(python, tmp_path, ["rename", "savers:WaitsWhenLarge", "durable"])
    while process.poll() is None and not (tmp_path / "waiting").exists():
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert ended(process)[0] == pytest.ExitCode.INTERRUPTED
    expected = {"rename": "passed", "savers:WaitsWhenLarge": "error", "durable": "error"}
    assert junit_cases(tmp_path) == expected
    assert_stopped_early(tmp_path, "interrupted")
