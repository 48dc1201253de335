"""``plug write`` and ``plug check``, alone and under simulated power cuts."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from durabench.cli.app import build
from durabench.commands import plug
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.result_reader import read_result
from durabench.records.verdicts import Verdict
from durabench.subjects.judgement import Judgement
from tests.engines.block.subjects import findings, require
from tests.support.searches import SmallSubject, verdict


def write(directory, output, strategy="durable", steps=3):
    told = []
    plug.write(directory, strategy, "torch", "256KiB", 5, steps, output, told.append)
    return told


@pytest.fixture
def written(tmp_path):
    """The directory, and the log of three saves into it."""
    directory, log = tmp_path / "drive", tmp_path / "log"
    directory.mkdir()
    with log.open("wb") as file:
        told = write(directory, file.fileno(), "rename+fsync+dirsync")
    assert "may be lost with it" in told[0]
    return directory, log


def check(directory, log, strategy=None):
    (outcome,) = plug.check(directory, log, strategy, None)[0].outcomes
    return outcome


def as_after_a_cut(log, end=b"", **origin):
    """Makes it the log of a writer that died in an earlier boot. No test can reboot the machine."""
    heading, _, rest = log.read_bytes().partition(b"\n")
    opening, brace, fields = heading.partition(b"{")
    fields = json.loads(brace + fields)
    fields["origin"] |= {"boot_id": "an earlier one"} | origin
    rest = rest.removesuffix(b"end finished\n") + end
    log.write_bytes(opening + json.dumps(fields).encode() + b"\n" + rest)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_check_changes_nothing_and_can_be_reported(written, tmp_path):
    directory, log = written
    before = contents(directory)
    (outcome,) = plug.check(directory, log, None, tmp_path / "r.jsonl")[0].outcomes
    assert (outcome.verdict, outcome.acked_step, outcome.loaded_step) == (Verdict.INTACT, 3, 3)
    assert contents(directory) == before
    assert read_result(tmp_path / "r.jsonl")[2].engine == "plug"


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda text: text + b"begin 4\nack 4\n", Verdict.ROLLED_BACK),
        (lambda text: text + b"begin 12\nack 12\nbegin 13\nack 1", Verdict.ROLLED_BACK),
        (lambda text: text.partition(b"begin 2")[0], Verdict.INTACT),
        (lambda text: b"Welcome\r\n" + text.replace(b"\n", b"\r\n") + b"closed.", Verdict.INTACT),
        (lambda text: text + b"ack 90\n" + text, Verdict.INTACT),
    ],
    ids=["ack-not-kept", "torn-last-line", "last-lines-never-arrived", "over-a-tty", "second-run"],
)
def test_the_log_decides_what_was_promised(written, edit, expected):
    directory, log = written
    as_after_a_cut(log)
    log.write_bytes(edit(log.read_bytes()))
    assert check(directory, log).verdict is expected


def test_damage_is_told_apart(written):
    directory, log = written
    (file,) = contents(directory)
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        opened.write(bytes(512))
    assert check(directory, log).verdict is Verdict.CORRUPT
    file.write_bytes(b"")
    assert check(directory, log).verdict is Verdict.LOST
    shutil.rmtree(file.parent)
    assert check(directory, log).verdict is Verdict.LOST


def test_a_log_that_proves_nothing_never_passes(written):
    directory, log = written
    heading, _, rest = log.read_bytes().partition(b"\n")
    for text, error, message in [
        (b"", UntestableError, "no acknowledgement"),
        (heading + b"\n", UntestableError, "no acknowledgement"),
        (rest, BadInputError, "lacks the first line"),
        (heading.replace(b"durabench-plug", b"../x") + b"\n" + rest, BadInputError, "damaged"),
        (
            heading.replace(b"rename+fsync+dirsync", b"a:B") + b"\n" + rest,
            BadInputError,
            "never imp",
        ),
    ]:
        log.write_bytes(text)
        with pytest.raises(error, match=message):
            check(directory, log)


def test_the_writer_stops_when_nobody_keeps_its_log(tmp_path):
    with subprocess.Popen(
        ["head", "-n", "4"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as head:
        write(tmp_path, head.stdin.fileno(), steps=None)
        assert head.stdout.read().endswith(b"ack 0\nbegin 1\nack 1\n")


class Pair(SmallSubject):
    """Both halves as one subject, without an interpreter's start for each state."""

    timeout_s = 60.0

    def __init__(self, log):
        self.log = log

    def prepare(self, directory):
        pass

    def run(self, directory, output):
        write(directory, output, steps=2)

    def promised(self, output):
        return output

    def judge(self, directory, output):
        self.log.write_bytes(output)
        if b"\nack" in output:
            as_after_a_cut(self.log)
        return Judgement(
            check(directory, self.log).verdict if b"\nack" in output else Verdict.INTACT
        )


def test_only_a_drive_that_honours_flushes_passes(tmp_path):
    pair = Pair(tmp_path / "log")
    assert verdict(findings(pair, "ext4", tmp_path, states=18)) is Verdict.INTACT
    assert verdict(findings(pair, "ext4:barrier=0", tmp_path, states=4)).unsafe


def test_the_commands_work_under_audit(tmp_path, monkeypatch):
    require()
    monkeypatch.chdir(tmp_path)
    command = f"{shlex.quote(sys.executable)} -m durabench plug"
    words = [
        *("audit", "--run", f"{command} write {{dir}} --size 256KiB --steps 1"),
        *("--check", f"{command} check {{dir}} --log {{output}}"),
        *("--fs", "ext4", "--fs", "ext4:barrier=0", "--max-states", "1", "--out", "r.jsonl"),
    ]
    assert build()(words, standalone_mode=False) == 1
    outcomes = [record for record in read_result(tmp_path / "r.jsonl") if record.kind == "outcome"]
    assert [(outcome.filesystem, outcome.verdict) for outcome in outcomes] == [
        ("ext4", Verdict.INTACT),
        ("ext4:barrier=0", Verdict.FAILED),
    ]
    assert "status 1: lost" in outcomes[1].detail
