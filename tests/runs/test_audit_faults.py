"""``audit`` under kills and I/O errors. Each program that passes has a twin with one mistake."""

import os
import shlex
import sys
from pathlib import Path

import pytest

from durabench.cli.app import build
from durabench.records.result_reader import read_result
from durabench.records.schema import Outcome, Trial
from durabench.records.verdicts import Reason, Verdict
from durabench.subjects.program import Program
from durabench.system.processes.children import forked

PYTHON = shlex.quote(sys.executable)
SETUP = "echo old > {dir}/f"
SAFE = "echo new > {dir}/t && sync {dir}/t && mv {dir}/t {dir}/f && sync {dir} && echo saved"
CHECK = "grep -qx new {dir}/f || { ! grep -q saved {output} && grep -qx old {dir}/f; }"
EITHER = "grep -qx -e new -e old {dir}/f"
LIVE_KILLS = ("--fault", "kill", "--engine", "live")
ERRORS = ("--fault", "io-error")

SQLITE_RUN = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1] + "/db", isolation_level=None)
db.execute("pragma synchronous=extra")
db.execute("create table t (step, data)")
for step in (1, 2):
    try:
        db.execute("insert into t values (?, ?)", (step, bytes(9000)))
    except sqlite3.Error:
        if sys.argv[2] == "raises":
            raise
    print("saved", step)
"""
SQLITE_CHECK = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1] + "/db")
assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
for line in open(sys.argv[2]):
    if line.startswith("saved"):
        assert db.execute("select data from t where step = " + line[6:]).fetchone() == (bytes(9000),)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    folder = tmp_path / "it's $HOME"
    folder.mkdir()
    monkeypatch.chdir(folder)
    yield folder
    assert list(folder.glob(".durabench-*")) == []


def audit(run, *more, check=CHECK, setup=SETUP):
    words = ["audit", "--setup", setup, "--run", run, "--check", check, "--out", "r.jsonl"]
    return build()([*words, "--fail-fast", *more], standalone_mode=False) or 0


def records(kind):
    return [record for record in read_result(Path("r.jsonl")) if isinstance(record, kind)]


def failure():
    (smallest,) = (outcome for outcome in records(Outcome) if outcome.smallest)
    return smallest


def script(text, flags="-S"):
    Path("job.py").write_text(text)
    return f"{PYTHON} {flags} job.py {{dir}}"


def test_a_safe_program_finishes_each_bound_and_gets_a_second_opinion():
    assert audit(SAFE, "--fault", "kill", *ERRORS) == 0
    trials = records(Trial)
    searches = [(trial.fault, trial.engine) for trial in trials]
    assert searches == [("kill", "live"), ("kill", "model"), ("io-error", "live")]
    assert all(trial.bound and trial.required_tried == trial.required_total for trial in trials)


@pytest.mark.parametrize(
    ("flags", "faults"),
    [
        (("--engine", "model"), {"power-cut"}),
        (("--engine", "live"), {"kill", "io-error"}),
        (("--fault", "all"), {"kill", "io-error", "power-cut"}),
    ],
)
def test_which_faults_are_made(flags, faults):
    assert audit("cat {dir}/f", *flags) == 3
    assert {outcome.fault for outcome in records(Outcome)} == faults


def test_a_search_that_was_cut_short_is_no_pass():
    assert audit(SAFE, *ERRORS, "--max-states", "2") == 3


@pytest.mark.parametrize("flags", [LIVE_KILLS, ("--engine", "model")])
def test_a_failure_names_the_line_of_a_python_script(capsys, flags):
    run = script("import sys\nopen(sys.argv[1] + '/f', 'w').write('new')\n", flags="")
    assert audit(run, *flags, check=EITHER) == 1
    assert "job.py:2" in capsys.readouterr().out
    build()(["replay", "r.jsonl", failure().id, "--keep", "kept"], standalone_mode=False)
    assert Path("kept/f").read_text() not in ("old\n", "new")


def test_a_script_keeps_its_own_sitecustomize(here, monkeypatch):
    Path("sitecustomize.py").write_text("WORD = 'new'")
    monkeypatch.setenv("PYTHONPATH", str(here))
    run = script("import sitecustomize\nprint(sitecustomize.WORD)", flags="")
    assert audit(SAFE.replace("echo new", run), "--fault", "kill", "--engine", "model") == 0


@pytest.mark.parametrize(("early", "status"), [(0, 0), (7, 1)])
def test_like_writes_with_output_between_them_are_not_one_case(early, status):
    run = f"""exec 3>> {{dir}}/log; for n in $(seq 12); do
        if [ $n = {early} ]; then echo $n; echo $n >&3; else echo $n >&3; echo $n; fi; done"""
    check = "test $(wc -l < {output}) -le $(wc -l < {dir}/log)"
    assert audit(run, *LIVE_KILLS, check=check, setup="touch {dir}/log") == status


def test_a_line_that_the_next_takes_back_gets_a_kill():
    check = 'test "$(tail -1 {output})" != saved || grep -qx new {dir}/f'
    assert audit(f"echo saved; echo not yet; {SAFE}", *LIVE_KILLS, check=check) == 1
    assert failure().point == "after it had printed 'saved'"
    assert audit(f"echo not yet; {SAFE}", *LIVE_KILLS, check=check) == 0


@pytest.mark.parametrize(("name", "status"), [("t", 0), ("f", 1)])
def test_a_kill_tears_a_single_long_write(name, status):
    run = f"dd if=new of={{dir}}/{name} bs=64K conv=notrunc status=none"
    Path("new").write_bytes(b"n" * 65536)
    Path("old").write_bytes(b"o" * 65536)
    check = "cmp -s new {dir}/f || cmp -s old {dir}/f"
    assert audit(run, *LIVE_KILLS, check=check, setup="cp old {dir}/f") == status


@pytest.mark.parametrize("command", ["echo new > {dir}/t", "sync {dir}/t", "sync {dir}"])
def test_a_swallowed_error_fails(command):
    assert audit(SAFE.replace(f"{command} &&", f"{{ {command}; true; }} &&"), *ERRORS) == 1
    assert failure().reason is Reason.HID_ERROR


@pytest.mark.long
@pytest.mark.parametrize(("then", "status"), [("&&", 0), (";", 1)])
def test_a_later_save_does_not_cover_up_a_swallowed_error(then, status):
    first = f"echo new > {{dir}}/a && sync {{dir}}/a {then} mv {{dir}}/a {{dir}}/f"
    second = "echo new > {dir}/b && mv {dir}/b {dir}/f"
    assert audit(f"{first} && {second}", *ERRORS, check=EITHER) == status


@pytest.mark.parametrize(("then", "status"), [("&&", 0), (";", 1)])
def test_calls_beside_the_directory_are_failed_too(then, status):
    run = f"echo new > {{dir}}.t {then} mv {{dir}}.t {{dir}}/f"
    assert audit(run, *ERRORS, check=EITHER) == status


@pytest.mark.parametrize(("late", "status"), [("true", 0), ("rm {dir}/f", 1)])
def test_what_a_failed_program_leaves_running_is_waited_for(late, status):
    run = f"mkdir {{dir}}/d || {{ (sleep 0.1; {late}) & exit 1; }}"
    assert audit(run, *ERRORS, check=EITHER) == status


def test_a_program_that_hangs_after_an_error_is_stuck():
    assert audit("mkdir {dir}/d || sleep 60", *ERRORS, "--timeout", "1", check=EITHER) == 1
    assert failure().verdict is Verdict.STUCK


@pytest.mark.parametrize(("then", "status"), [("&&", 0), (";", 1)])
def test_a_directory_too_large_for_snapshots_gets_the_same_verdict(then, status):
    setup = f"{SETUP}; truncate -s 200M {{dir}}/sparse"
    run = f"mkdir {{dir}}/d {then} echo saved && mkdir -p {{dir}}/d"
    check = "test -d {dir}/d || ! grep -q saved {output}"
    assert audit(run, *ERRORS, check=check, setup=setup) == status


def test_checks_in_two_processes_read_their_own_output(tmp_path):
    os.mkfifo("turn")
    # Neither check reads its output until both have begun.
    check = (
        "if mkdir first; then cat turn; else echo > turn; fi; test -d {dir} && grep -q a {output}"
    )
    program = Program("", "true", check, tmp_path, 30)

    def judging(output):
        return forked(lambda channel: channel.send(program.judge(tmp_path, output).verdict))

    with judging(b"a") as one, judging(b"b") as other:
        assert (one.receive(30), other.receive(30)) == (Verdict.INTACT, Verdict.FAILED)


@pytest.mark.long
@pytest.mark.parametrize(("on_error", "status"), [("raises", 0), ("goes-on", 1)])
def test_sqlite(on_error, status):
    Path("check.py").write_text(SQLITE_CHECK)
    run, check = f"{script(SQLITE_RUN)} {on_error}", f"{PYTHON} -S check.py {{dir}} {{output}}"
    assert audit(run, "--engine", "live", check=check, setup="") == status
