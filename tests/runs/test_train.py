"""``durabench train``, from the command line to the exit status."""

import pytest

from durabench.records.schema import Note, Outcome
from durabench.records.verdicts import Reason, Verdict
from durabench.system.linux.landlock import can_confine
from tests.support.commands import ROOT, durabench, records

SCRIPT = ROOT / "tests/support/training_script.py"
long = pytest.mark.long


def train(tmp_path, *flags, ways="", folder="{dir}/ck", script=SCRIPT, timeout_s=280):
    """Return the exit status, the words on either stream, and the outcomes."""
    anywhere = [] if can_confine() else ["--writable", "/"]
    arguments = [script, "--out", "out.jsonl", *anywhere, *flags, "--", folder, *ways.split()]
    done = durabench("train", *arguments, cwd=tmp_path, timeout_s=timeout_s)
    assert not list(tmp_path.glob(".durabench-*"))
    result = tmp_path / "out.jsonl"
    found = records(result, Outcome) if result.exists() else []
    return done.returncode, " ".join((done.stdout + done.stderr).split()), found


def test_a_careful_script_is_safe(tmp_path):
    status, said, found = train(tmp_path, "--fault", "kill", "--engine", "model")
    assert status == 0, said
    assert {outcome.acked_step for outcome in found} == {None, 3, 6, 9}
    assert "for each minute of processor time" in said
    assert not (tmp_path / "ck").exists()


def test_a_silent_restart_is_caught_and_replayed(tmp_path):
    status, said, found = train(tmp_path, "--fail-fast", ways="in-place forgiving")
    assert status == 1, said
    assert "silently started from nothing" in said
    lost = next(o for o in found if o.verdict is Verdict.LOST and o.replay)
    assert "last.pt" in durabench("replay", "out.jsonl", lost.id, cwd=tmp_path).stdout


@long
@pytest.mark.parametrize("way", ["unseeded", "hashes"])
def test_a_script_that_is_not_deterministic_is_never_safe(tmp_path, way):
    status, said, found = train(tmp_path, "--fault", "kill", "--engine", "model", ways=way)
    assert status == 3, said
    assert {(o.verdict, o.reason) for o in found} == {(Verdict.INTACT, Reason.NOT_DETERMINISTIC)}
    (note,) = records(tmp_path / "out.jsonl", Note)
    assert "not deterministic. Between two runs with no crash, ck/step-9.pt" in note.message
    assert "durabench train SCRIPT --fault kill" in said


@long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("flags", "ways", "expected"),
    [
        ("--fault all", "", 0),
        ("--fault power-cut", "no-dirsync", 1),
        ("--fault power-cut", "background", 0),
        ("--fault power-cut", "background no-dirsync", 1),
        ("--fault kill", "background no-copy", 1),
        ("--fault kill", "oldest", 1),
        ("--fault kill", "unseeded oldest", 1),
        ("--fault kill --engine live --cold", "", 0),
        ("--fault kill --engine live --cold --fail-fast", "in-place forgiving", 1),
        ("--max-states 2", "", 3),
    ],
)
def test_each_fault_and_its_control(tmp_path, flags, ways, expected):
    status, said, _ = train(tmp_path, *flags.split(), ways=ways, timeout_s=880)
    assert status == expected, said


@long
def test_a_script_that_never_resumes_rightly_is_told_so(tmp_path):
    status, said, _ = train(tmp_path, "--fault", "kill", "--fail-fast", ways="no-random")
    assert status == 1
    assert "even when it is stopped between saves" in said


@long
@pytest.mark.parametrize(
    ("ways", "words"),
    [
        ("never-saves", "left no checkpoint"),
        ("at-the-end", "no checkpoint before the last"),
        ("once", "only one checkpoint"),
    ],
)
def test_a_script_with_nothing_to_resume_from_is_unknown(tmp_path, ways, words):
    status, said, _ = train(tmp_path, ways=ways)
    assert (status, words in said) == (3, True), said


@long
@pytest.mark.skipif(not can_confine(), reason="The kernel has no Landlock.")
@pytest.mark.parametrize("allowed", [False, True])
def test_a_script_that_saves_elsewhere_is_unknown(tmp_path, allowed):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    flags = ["--writable", elsewhere] if allowed else []
    status, said, _ = train(tmp_path, *flags, folder=elsewhere)
    assert status == 3
    assert ("left no checkpoint" if allowed else "outside its scratch folder") in said
    assert any(elsewhere.iterdir()) is allowed


@long
@pytest.mark.parametrize(
    ("text", "words"),
    [(None, "Cannot read"), ("ls -l $HOME", "not a Python script"), ("open('x')", "--setup")],
)
def test_bad_input_gets_a_way_out(tmp_path, text, words):
    if text:
        (tmp_path / "job.py").write_text(text)
    status, said, _ = train(tmp_path, script="job.py")
    assert (status, words in said) == (2, True), said


@long
@pytest.mark.parametrize(("library", "expected"), [("durabench", 0), ("dcp", 1)])
def test_background_saves_of_libraries(tmp_path, library, expected):
    script = ROOT / "tests/support/framework_script.py"
    status, said, found = train(tmp_path, "--engine", "model", script=script, folder=library)
    assert status == expected, said
    assert {o.verdict for o in found if o.fault == "kill"} == {Verdict.INTACT}


@long
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(("version", "expected"), [("plain", 1), ("durable", 0)])
@pytest.mark.parametrize("name", ["lightning", "trainer"])
def test_the_examples(tmp_path, name, version, expected):
    pytest.importorskip({"trainer": "transformers"}.get(name, name))
    script = ROOT / f"examples/{name}_{version}.py"
    status, said, _ = train(tmp_path, script=script, timeout_s=2900)
    assert status == expected, said
