"""``audit`` and ``replay`` as a user types them."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from xml.etree import ElementTree

import psutil
import pytest

from durabench.cli.app import build
from durabench.records.errors import BadInputError
from durabench.records.result_reader import read_result
from durabench.records.schema import Outcome
from durabench.records.verdicts import Verdict
from tests.engines.block.subjects import left_behind, require

SETUP = "echo old > {dir}/f"
UNSAFE = "echo new > {dir}/t && sync {dir}/t && mv {dir}/t '{dir}/f' && echo saved"
SAFE = UNSAFE.replace("echo saved", "sync {dir} && echo saved")
CHECK = 'grep -qx new "{dir}/f" || { ! grep -q saved {output} && grep -qx old {dir}/f; }'
ENGINES = [("--fs", "ext4"), ("--engine", "model")]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """A name that no shell would leave alone."""
    folder = tmp_path / "it's $HOME"
    folder.mkdir()
    monkeypatch.chdir(folder)
    yield folder
    assert left_behind(tmp_path) == []
    assert list(folder.glob(".durabench-*")) == []


def durabench(*words):
    if "--fs" in words:
        require(words[words.index("--fs") + 1])
    return build()(list(words), standalone_mode=False) or 0


def audit(run, *more, check=CHECK, setup=SETUP):
    words = ("--setup", setup, "--run", run, "--check", check, "--out", "r.jsonl")
    return durabench("audit", *words, "--max-states", "30", *more)


def outcomes(here):
    return [record for record in read_result(here / "r.jsonl") if isinstance(record, Outcome)]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_safe_program_passes(here, engine):
    assert audit(SAFE, *engine) == 0
    assert {outcome.verdict for outcome in outcomes(here)} == {Verdict.INTACT}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_failure_prints_the_command_that_rebuilds_it(here, capsys, engine):
    check = f"echo >> ran; {CHECK} || {{ echo {{dir}}/f is stale; exit 4; }}"
    assert audit(UNSAFE, *engine, "--junit", "r.xml", check=check) == 1
    assert ElementTree.parse("r.xml").find(".//failure") is not None
    failures = {o.detail for o in outcomes(here) if o.verdict is Verdict.FAILED}
    assert failures == {"--check exited with status 4: {dir}/f is stale"}

    (here / "ran").unlink()
    command = shlex.split(re.search(r"durabench (replay .*)", capsys.readouterr().out)[1])
    assert durabench(*command, "--keep", "kept") == 0
    shown = capsys.readouterr().out
    assert re.search(r"rename.*power cut.*Files afterwards:.*  f  4 bytes", shown, re.DOTALL)
    assert (here / "kept/f").read_text() == "old\n"
    assert not (here / "ran").exists()
    with pytest.raises(BadInputError, match="already exists"):
        durabench(*command, "--keep", "kept")
    with pytest.raises(BadInputError, match="has no state '999'"):
        durabench("replay", "r.jsonl", "999")


def test_what_a_program_would_buffer_in_a_pipe_still_counts(here):
    # Were it held until the exit, the message would come after the flush that makes it true.
    program = (
        "import os; os.rename('{dir}/t', '{dir}/f'); print('saved'); "
        "os.fsync(os.open('{dir}', os.O_RDONLY))"
    )
    run = f'echo new > {{dir}}/t && sync {{dir}}/t && {shlex.quote(sys.executable)} -IS -c "{program}"'
    assert audit(run, "--fs", "ext4", "--max-states", "24") == 1


@pytest.mark.parametrize(
    ("run", "more", "message"),
    [
        ("echo broken >&2; exit 3", {}, "--run exited with status 3: broken"),
        (SAFE, {"check": "false"}, "With no cut, --check exited with status 1"),
        (SAFE, {"setup": "no-such-program"}, "--setup exited with status 127"),
        ("sleep 60", {}, "--run was still running after 1 s"),
        ("cat {output}", {}, "Drop it from --run"),
        (" ", {}, "--run is empty"),
        ("sleep 60 &", {}, "--run left a process that was still running"),
        (SAFE, {"check": "grep -q saved {ouput} || test -d {dir}"}, "Did you mean {output}"),
    ],
)
def test_a_command_that_fails_with_no_cut_is_bad_input(here, run, more, message):
    with pytest.raises(BadInputError, match=message):
        audit(run, "--timeout", "1" if "sleep" in run else "60", **more)
    assert os.listdir(here) == []


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--fs", "ext4:nonsense"), "Unknown parameter 'nonsense'"),
        (("--fs", "ext4", "--engine", "model"), "needs the block engine"),
        (("--fault", "bit-rot"), "cannot make the fault bit-rot.*Choose --fault kill"),
        (("--fault", "none"), "always rehearses"),
        (("--fault", "kill", "--fs", "ext4"), "--fs is for power cuts"),
        (("--budget", "soon"), "not a duration"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(here, more, message):
    with pytest.raises(BadInputError, match=message):
        audit("touch ran", *more)
    assert os.listdir(here) == []


@pytest.mark.parametrize("engine", ENGINES)
def test_work_that_outlives_the_shell_is_cut_too(engine):
    run = "echo x > {dir}/x; (sleep 0.2; echo new > {dir}/f) &"
    assert audit(run, *engine, check="grep -qx -e new -e old {dir}/f") == 1


@pytest.mark.parametrize("prefix", ["", "[rank0]: "])
def test_a_failed_check_is_quoted_from_the_name_of_its_exception(here, capsys, prefix):
    raising = f"{shlex.quote(sys.executable)} -IS -c 'raise EOFError(\"no data \" * 2000)'"
    check = f"{CHECK} || {{ {raising} 2>&1 | sed 's/^/{prefix}/'; exit 1; }}"
    assert audit(UNSAFE, "--engine", "model", check=check) == 1
    assert "Found: --check exited with status 1: EOFError: no data" in capsys.readouterr().out


def test_a_check_that_never_looks_is_no_pass(capsys):
    assert audit(SAFE, "--engine", "model", check="true") == 3
    assert "--check does not mention {dir}" in capsys.readouterr().out


def test_a_run_that_writes_nothing_is_untested(here):
    assert audit("cat {dir}/f", check="true") == 3
    (outcome,) = outcomes(here)
    assert outcome.verdict is Verdict.UNTESTED
    with pytest.raises(BadInputError, match="never ran"):
        durabench("replay", "r.jsonl", outcome.id)


def test_an_explicit_filesystem_never_falls_back(here, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    words = ("audit", "--run", SAFE, "--check", CHECK, "--fs=xfs", "--out", "r.jsonl")
    assert durabench(*words) == 3
    assert [(o.engine, o.verdict) for o in outcomes(here)] == [("block", Verdict.UNTESTED)]


def test_a_check_that_hangs_on_a_state_fails_it(here, monkeypatch):
    monkeypatch.setattr("durabench.subjects.program._LEAST_CHECK_S", 0.5)
    monkeypatch.setattr("durabench.subjects.program._CHECK_PATIENCE", 1)
    assert audit(UNSAFE, "--fs", "ext4", "--max-states", "1", check=f"{CHECK} || sleep 60") == 1
    assert "still running" in outcomes(here)[0].detail


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing_but_the_result(here, number):
    require()
    # The first check is the one with no cut. The second holds a file open on the mounted state.
    check = "test -e first || exec touch first; touch second; exec sleep 60 < {dir}"
    words = ["audit", "--run", SAFE, "--check", check, "--fs", "ext4", "--out", "r.jsonl"]
    with subprocess.Popen(
        [sys.executable, "-m", "durabench", *words],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        deadline_s = time.monotonic() + 100
        while not (here / "second").exists() and time.monotonic() < deadline_s:
            time.sleep(0.02)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        assert process.wait(30) == 130
    assert len(family) >= 3
    for member in family:
        with suppress(psutil.NoSuchProcess):
            assert member.status() == psutil.STATUS_ZOMBIE
    assert read_result(here / "r.jsonl")[-1].status == "interrupted"
