"""``plug write`` and ``plug check``, alone and under simulated power cuts."""

import json
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from durabench.cli.app import build
from durabench.commands import plug
from durabench.engines.block.disk import attached_disk
from durabench.engines.block.log import read_log, replayed
from durabench.engines.block.recorder import DiskContents, recorder
from durabench.engines.model.engine import ModelEngine
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.result_reader import read_result
from durabench.records.schema import Outcome
from durabench.records.sizes import GIB
from durabench.records.verdicts import Fault, Verdict
from durabench.report.load.results import load_results
from durabench.report.render.markdown import markdown_page
from durabench.storage.filesystems import FilesystemSpec
from durabench.subjects.judgement import Judgement
from durabench.system.scratch.leftovers import release_under
from tests.engines.block.subjects import findings, require
from tests.report import canned
from tests.support import commands, searches
from tests.support.limited_fuse import server_command, wait_for_mount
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
    (outcome,) = plug.check(str(directory), log, strategy, None)[0].outcomes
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
    (outcome,) = plug.check(str(directory), log, None, tmp_path / "r.jsonl")[0].outcomes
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


@pytest.mark.long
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


def checked(directory, log, *flags):
    """The status of ``plug check``, and the fault and verdict that it recorded."""
    out = log.with_name("checked.jsonl")
    out.unlink(missing_ok=True)
    words = ["plug", "check", directory, "--log", log, "--out", out, *flags]
    status = build()(list(map(str, words)), standalone_mode=False) or 0
    (outcome,) = commands.records(out, Outcome)
    return status, outcome.fault, outcome.verdict


CUT, MISSED = (0, "power-cut", "intact"), (3, "power-cut", "untested")


def test_with_the_power_left_on_there_is_no_power_cut_verdict(written):
    directory, log = written
    assert checked(directory, log) == (0, "none", "intact")
    log.write_bytes(log.read_bytes().removesuffix(b"end finished\n"))
    assert checked(directory, log) == MISSED


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, CUT),
        ({"end": b"end stopped\n"}, MISSED),
        ({"end": b"end finished\n"}, MISSED),
        ({"filesystem": "nfs4"}, MISSED),
    ],
    ids=["cut", "shut down", "over before the reboot", "copied from elsewhere"],
)
def test_a_reboot_counts_only_if_it_cut_this_storage_short(written, changes, expected):
    directory, log = written
    as_after_a_cut(log, **changes)
    assert checked(directory, log) == expected


def test_a_writer_that_was_stopped_says_so_even_if_its_log_does_not(tmp_path):
    directory, log = tmp_path / "drive", tmp_path / "log"
    directory.mkdir()
    command = [*commands.DURABENCH, "plug", "write", directory, "--size", "64KiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        log.write_bytes(b"".join(writer.stdout.readline() for _ in range(4)))
        writer.terminate()
        writer.stdout.close()
    as_after_a_cut(log)
    assert checked(directory, log) == MISSED


def test_a_save_that_fails_leaves_its_evidence(tmp_path):
    (tmp_path / "drive").mkdir()
    flags = ("--strategy", "buggy:RaisesAtStepFive")
    done = commands.durabench("plug", "write", "drive", "--size", "64KiB", *flags, cwd=tmp_path)
    (tmp_path / "log").write_text(done.stdout)
    again = commands.durabench("plug", "check", "drive", "--log", "log", *flags, cwd=tmp_path)
    assert (done.returncode, again.returncode) == (2, 1), again.stdout
    # Step 4 comes back, and only then does the saver trip over step 5 again.
    assert again.stdout.startswith("stuck: the next save")


def test_the_death_of_a_fuse_mounts_program_is_no_power_cut(tmp_path):
    backing, point, log = tmp_path / "backing", tmp_path / "mount", tmp_path / "log"
    backing.mkdir()
    point.mkdir()
    require()

    @contextmanager
    def served():
        with subprocess.Popen(server_command(backing, point)) as server:
            try:
                wait_for_mount(point, server)
                yield server
            finally:
                server.kill()
                release_under(point)

    command = [*commands.DURABENCH, "plug", "write", point, "--size", "64KiB"]
    with served() as server, subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        lines = [writer.stdout.readline() for _ in range(4)]
        server.kill()
        log.write_bytes(b"".join(lines) + writer.stdout.read())
    assert (writer.returncode, log.read_bytes().splitlines()[-1]) == (0, b"end storage-down")
    with served():
        assert checked(point, log) == MISSED


def test_a_disk_that_dies_under_a_live_machine_counts_as_a_cut(tmp_path):
    require()
    ext4, log, writes = FilesystemSpec("ext4"), tmp_path / "log", tmp_path / "writes"
    command = [*commands.DURABENCH, "plug", "write", "--size", "64KiB"]
    with recorder(GIB) as served, attached_disk(served, ext4, tmp_path) as disk:
        disk.format(writes)
        with (
            disk.mounted() as root,
            subprocess.Popen([*command, root], stdout=subprocess.PIPE) as writer,
        ):
            lines = [writer.stdout.readline() for _ in range(4)]
            served.child.kill()
            log.write_bytes(b"".join(lines) + writer.stdout.read())
    assert (writer.returncode, log.read_bytes().splitlines()[-1]) == (0, b"end storage-down")
    with recorder(GIB) as served, attached_disk(served, ext4, tmp_path) as disk:
        disk.load(
            DiskContents(replayed(read_log(writes), 0), (writes,), tmp_path / "overlay", False)
        )
        with disk.mounted() as root:
            assert checked(root, log) == CUT


def test_a_real_cut_removes_the_caveat_for_its_own_target_alone(written, tmp_path):
    directory, log = written
    as_after_a_cut(log)
    assert checked(directory, log) == CUT
    elsewhere = canned.write(tmp_path / "other.jsonl", canned.typical())
    page = markdown_page(load_results([elsewhere, log.with_name("checked.jsonl")]))
    assert "Whether a drive honours flushes" in page


def test_a_check_takes_the_name_and_label_that_a_run_had(written):
    directory, log = written
    assert checked(f"nvme={directory}", log, "--label", "Vendor A")[0] == 0
    (file,) = load_results([log.with_name("checked.jsonl")]).sources
    assert (file.label, [target.name for target in file.targets.values()]) == ("Vendor A", ["nvme"])


@pytest.mark.parametrize("strategy", ["durable", "rename+fsync+dirsync"])
def test_a_directory_that_is_taken_away_cleanly_is_no_outage_and_no_loss(tmp_path, strategy):
    """As after a lazy unmount, the path is still there, and leads to an empty directory."""
    directory, log = tmp_path / "drive", tmp_path / "log"
    directory.mkdir()
    command = [*commands.DURABENCH, "plug", "write", directory, "--strategy", strategy]
    with subprocess.Popen(
        [*command, "--size", "64KiB"], stdout=subprocess.PIPE, bufsize=0
    ) as writer:
        lines = [writer.stdout.readline() for _ in range(4)]
        directory.rename(tmp_path / "away")
        directory.mkdir()
        log.write_bytes(b"".join(lines) + writer.communicate(timeout=60)[0])
    assert (writer.returncode, log.read_bytes().splitlines()[-1]) == (2, b"end failed")
    shutil.rmtree(directory)
    (tmp_path / "away").rename(directory)
    assert checked(directory, log) == MISSED


def test_a_check_of_the_wrong_directory_blames_no_power_cut(written, tmp_path):
    _, log = written
    as_after_a_cut(log)
    assert checked(tmp_path, log) == (1, "none", "lost")


@pytest.mark.parametrize("cut", [False, True])
def test_a_directory_that_has_vanished_is_lost(written, cut):
    directory, log = written
    if cut:
        as_after_a_cut(log)
    shutil.rmtree(directory)
    assert checked(directory, log) == (1, "none", "lost")
    assert checked(directory / "deeper", log) == (1, "none", "lost")
    with pytest.raises(BadInputError, match="not a directory"):
        check(log, log)


class InNewDirectories(Pair):
    """The user makes the directory just before, and flushes nothing."""

    def run(self, directory, output):
        (directory / "a/b").mkdir(parents=True)
        write(directory / "a/b", output, steps=1)

    def judge(self, directory, output):
        promised = b"\nack" in output and not (directory / "a/b").is_dir()
        return Judgement(Verdict.LOST if promised else Verdict.INTACT)


def test_a_directory_that_was_only_just_made_is_not_lost_to_a_sound_drive(tmp_path):
    subject, storage = InNewDirectories(None), searches.directory(tmp_path)
    cuts = searches.planned(ModelEngine(), subject, Fault.POWER_CUT, storage, searches.limited(60))
    assert verdict(searches.found_by(cuts)) is Verdict.INTACT
