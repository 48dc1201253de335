"""The engine's records and budgets, and what it does when it, or its subject, goes wrong."""

import errno
import itertools
import os
import signal
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from durabench.engines.block import recorder, selfcheck, worker
from durabench.engines.block.needs import check_available
from durabench.engines.budget import Budget
from durabench.engines.search import search
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import Outcome, Trial
from durabench.records.sizes import KIB, MIB
from durabench.records.verdicts import Verdict
from durabench.storage.filesystems import parse_filesystem
from durabench.storage.images import check_options
from durabench.subjects.judgement import Judgement
from durabench.subjects.subject import Progress
from durabench.system.linux import fuse_device, mounts
from durabench.system.processes.children import call_forked, forked
from durabench.system.scratch.folders import remove_tree
from tests.engines.block.subjects import (
    Replacing,
    findings,
    is_alive,
    left_behind,
    payload,
    require,
)
from tests.support.searches import found_by, limited, outcomes, planned_cuts, verdict

EXT4 = parse_filesystem("ext4")
SAFE = "rename+fsync+dirsync"


@pytest.fixture(autouse=True)
def _leaves_nothing(tmp_path):
    require()
    before = set(psutil.Process().children(recursive=True))
    yield
    assert left_behind(tmp_path) == []
    assert list(tmp_path.rglob(".durabench-*")) == []
    assert set(psutil.Process().children(recursive=True)) <= before


def small(recipe=SAFE):
    return Replacing(recipe, 64 * KIB, steps=1)


def trials(found):
    return {finding.schedule: finding for finding in found if isinstance(finding, Trial)}


def test_a_whole_search_tells_what_it_did(tmp_path):
    told = []
    found = findings(small("overwrite+fsync"), "ext4", tmp_path, progress=lambda *n: told.append(n))
    by_schedule = trials(found)
    assert list(by_schedule) == ["quiet", "commits", "write-back"]
    for trial in by_schedule.values():
        states = [outcome for outcome in outcomes(found) if outcome.trial == trial.id]
        assert trial.states_tried == trial.states_total == len(states)
        positions = [event.position for event in trial.events]
        assert positions == sorted(positions)
    assert told[-1] == (len(outcomes(found)),) * 2

    events = by_schedule["commits"].events
    calls = [(event.action, *event.paths) for event in events if event.kind == "call"]
    assert calls == [(action, "model") for action in ("open", "write", "flush", "close")]
    at = {event.label: event.position for event in events}
    lost = [outcome for outcome in outcomes(found) if outcome.verdict is Verdict.LOST]
    # Only a commit in the middle of the save shows that it is not atomic.
    assert lost
    assert by_schedule["quiet"].id not in {outcome.trial for outcome in lost}
    window = [o.position for o in lost if o.trial == by_schedule["commits"].id]
    assert at["open model"] < min(window) <= max(window) < at["close model"]


def test_a_torn_write_is_found_in_a_file_that_is_never_resized(tmp_path):
    class InPlace(Replacing):
        def save(self, directory, data):
            with (directory / "model").open("r+b", buffering=0) as file:
                file.write(data)
                os.fsync(file.fileno())

    found = findings(InPlace("", 64 * KIB, steps=1), "ext4", tmp_path, Verdict.LOST, states=30)
    assert verdict(found) is Verdict.LOST
    assert "torn" in outcomes(found)[-1].point


def test_the_default_search_of_a_save_in_focus_reaches_its_last_call(tmp_path):
    class PrunesItsOnlyCopy(Replacing):
        """The first save ends by deleting its file, which only a later commit makes durable."""

        focus = 1

        def save(self, directory, data):
            super().save(directory, data)
            if data == self.payloads[1]:
                (directory / "model").unlink()

        def progress(self, output):
            return Progress(in_focus=output.count(b"begin") == self.focus)

    subject = PrunesItsOnlyCopy(SAFE, 16 * KIB, steps=3)
    cuts = planned_cuts(subject, "ext4", tmp_path, Budget.by_default(optional_s=0))
    assert verdict(found_by(cuts, Verdict.LOST)) is Verdict.LOST
    subject.focus = 3
    found = found_by(cuts)
    assert {outcome.acked_step for outcome in outcomes(found)} == {2, 3}
    assert verdict(found) is Verdict.INTACT
    assert all(t.bound and t.required_tried == t.required_total for t in trials(found).values())


def test_what_is_printed_before_a_flush_is_judged_before_it(tmp_path):
    class Hasty(Replacing):
        """Acknowledges, and at once flushes by a call at which the gate does not stop."""

        def run(self, directory, output):
            file = os.open(directory / "new", os.O_WRONLY | os.O_CREAT)
            os.write(file, self.payloads[1])
            os.fsync(file)
            (directory / "new").replace(directory / "model")
            root = os.open(directory.parent, os.O_RDONLY)
            os.write(output, b"ack 1\n")
            mounts.write_back(root)

    found = findings(Hasty("", 64 * KIB, steps=1), "ext4", tmp_path, Verdict.ROLLED_BACK, states=40)
    assert verdict(found) is Verdict.ROLLED_BACK


@pytest.mark.parametrize("states", [1, 2, 7])
def test_a_budget_of_states_is_kept_to(tmp_path, states):
    found = findings(small(), "ext4", tmp_path, states=states)
    assert len(outcomes(found)) == sum(t.states_tried for t in trials(found).values()) == states
    assert all(trial.states_total > trial.states_tried for trial in trials(found).values())
    # None of the schedules is left out of the count.
    assert all(trials(found)[name].required_total for name in ("quiet", "commits", "write-back"))
    assert trials(found)["commits"].required_tried == states // 2


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [("overwrite+fsync", Verdict.LOST), ("rename+fsync", Verdict.ROLLED_BACK)],
)
def test_no_time_at_all_does_not_make_an_unsafe_save_look_safe(tmp_path, recipe, expected):
    found = findings(small(recipe), "ext4", tmp_path, seconds=1e-9)
    assert (verdict(found), len(outcomes(found))) == (expected, 9)


def test_the_same_files_are_judged_once_and_at_the_path_of_the_run(tmp_path):
    class Telling(Replacing):
        def run(self, directory, output):
            (tmp_path / "run").write_text(f"{directory}\n")
            super().run(directory, output)

        def judge(self, directory, output):
            with (tmp_path / "judged").open("a") as file:
                file.write(f"{directory}\n")
            return super().judge(directory, output)

    findings(Telling(SAFE, 64 * KIB, steps=1), "ext4", tmp_path, states=20)
    judged = (tmp_path / "judged").read_text().splitlines(keepends=True)
    assert set(judged) == {(tmp_path / "run").read_text()}
    assert 1 < len(judged) < 20


def test_what_a_judge_writes_reaches_no_other_state(tmp_path):
    class Marking(Replacing):
        def judge(self, directory, output):
            seen = (directory / "mark").exists()
            (directory / "mark").touch()
            (directory / "model").unlink()
            return Judgement(Verdict.STUCK if seen else Verdict.INTACT)

    assert verdict(findings(Marking(SAFE, KIB), "ext4", tmp_path, states=12)) is Verdict.INTACT


def untested(found):
    """The reason, once it is certain that the fault showed as nothing else."""
    *before, last = outcomes(found)
    assert {outcome.verdict for outcome in before} <= {Verdict.INTACT}
    assert last.verdict is Verdict.UNTESTED
    return last.detail


@pytest.mark.parametrize(
    ("stage", "act", "reason"),
    [
        ("run", lambda: 1 / 0, "With no fault at all, the writer raised ZeroDivisionError"),
        ("run", lambda: os._exit(7), "exited with status 7"),
        ("run", lambda: time.sleep(60), "hung for 1 s"),
        ("run", lambda: None, "wrote nothing"),
        ("judge", lambda: 1 / 0, "The block engine failed (ZeroDivisionError"),
        ("judge", lambda: os.kill(os.getpid(), signal.SIGKILL), "died of signal 9"),
    ],
)
def test_a_subject_that_fails_by_itself_never_passes(tmp_path, stage, act, reason):
    subject = small()
    subject.timeout_s = 1.0 if "hung" in reason else 30.0
    setattr(subject, stage, lambda directory, output: act())
    assert reason in untested(findings(subject, "ext4", tmp_path))


def signal_the_recorder(harness, number):
    """From a descendant of the worker. The recorder is the worker's elder sibling."""
    ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    for process in psutil.Process(harness).children():
        descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
        if process.pid not in ours and "/dev/fuse" in map(os.readlink, descriptors):
            process.send_signal(number)


@pytest.mark.parametrize(
    ("filesystem", "stage", "number"),
    [
        ("ext4", "run", signal.SIGKILL),
        ("ext4", "judge", signal.SIGSTOP),
        ("xfs", "judge", signal.SIGKILL),
        ("btrfs", "judge", signal.SIGKILL),
    ],
)
def test_a_dead_recorder_is_not_a_lost_checkpoint(tmp_path, monkeypatch, filesystem, stage, number):
    monkeypatch.setattr(recorder, "STALL_S", 2.0 if number == signal.SIGSTOP else 30.0)
    subject, harness = small(), os.getpid()
    go_on = getattr(subject, stage)

    def sabotaged(directory, output):
        signal_the_recorder(harness, number)
        go_on(directory, output)
        return Judgement(Verdict.LOST)

    setattr(subject, stage, sabotaged)
    assert "The recorder died" in untested(findings(subject, filesystem, tmp_path))


def test_a_full_scratch_disk_is_not_a_lost_checkpoint(tmp_path):
    with mounts.mounted("tmpfs", "small", ["size=48m"], tmp_path):
        found = findings(Replacing(SAFE, 12 * MIB), "ext4", tmp_path)
        assert list(tmp_path.iterdir()) == []
    assert "The scratch disk is full" in untested(found)


def test_a_filesystem_that_does_not_mount_is_lost(tmp_path, monkeypatch):
    create = mounts._create

    def damaged(kind, source, options):
        if kind == "ext4" and (tmp_path / "ran").exists():
            with open(source, "r+b", buffering=0) as device:
                device.write(payload(0, 8 * KIB))
        return create(kind, source, options)

    subject = small()
    run = subject.run
    subject.run = lambda *arguments: (run(*arguments), (tmp_path / "ran").touch())
    monkeypatch.setattr(mounts, "_create", damaged)
    outcome, *_ = outcomes(findings(subject, "ext4", tmp_path, states=1))
    assert outcome.verdict is Verdict.LOST
    assert "did not mount" in outcome.detail


@pytest.mark.parametrize(
    ("flush", "reason"),
    [
        (lambda root: None, "lost a flushed write"),
        (None, "kept a write that was never flushed"),
    ],
)
def test_the_self_check_can_fail(tmp_path, monkeypatch, flush, reason):
    monkeypatch.setattr(worker, "_self_checked", set())
    if flush:
        monkeypatch.setattr(selfcheck, "flush_tree", flush)
    else:
        monkeypatch.setattr(selfcheck, "_survivors", lambda *_: {"flushed", "unflushed"})
    assert reason in untested(findings(small(), "ext4", tmp_path))
    assert worker._self_checked == set()


def test_a_disk_that_drops_flushes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder._LoggedDisk, "flush", lambda self: None)
    assert "drops cache flushes" in untested(findings(small(), "ext4", tmp_path))


def test_two_searches_at_once_keep_to_themselves(tmp_path):
    def cuts(recipe):
        return closing(search(planned_cuts(small(recipe), "ext4", tmp_path, limited(6))))

    with cuts(SAFE) as safe, cuts("overwrite") as unsafe:
        pairs = list(itertools.zip_longest(safe, unsafe))
    assert verdict([first for first, _ in pairs]) is Verdict.INTACT
    assert verdict([second for _, second in pairs]) is Verdict.LOST


def test_even_sigkill_leaves_no_mount_or_loop_device(tmp_path):
    def body(channel):
        subject = small()
        subject.judge = lambda *_: (channel.send("mounted"), time.sleep(60))
        found_by(planned_cuts(subject, "ext4", tmp_path / "scratch"))

    (tmp_path / "scratch").mkdir()
    with forked(body) as harness:
        assert harness.receive(60) == "mounted"
        assert left_behind(tmp_path) != []
        family = psutil.Process(harness.pid).children(recursive=True)
        os.kill(harness.pid, signal.SIGKILL)
        deadline_s = time.monotonic() + 30
        while any(map(is_alive, family)) and time.monotonic() < deadline_s:
            time.sleep(0.02)
        assert not any(map(is_alive, family))
    remove_tree(tmp_path / "scratch")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("ext4:data=writebak", "data"),
        ("xfs:nonsense", "Unknown parameter 'nonsense'"),
        ("ext4:data=ordered,journal_async_commit", "refused to mount"),
    ],
)
def test_a_bad_mount_option_is_bad_input(tmp_path, text, reason):
    require(text)
    with pytest.raises(BadInputError, match=reason):
        check_options(parse_filesystem(text), tmp_path)
    with pytest.raises(BadInputError, match=reason):
        findings(small(), text, tmp_path)
    check_options(parse_filesystem("ext4:data=writeback,noatime"), tmp_path)


def test_without_root_it_is_untested(open_path):
    def as_nobody():
        cuts = planned_cuts(small(), "ext4", open_path)
        os.setuid(65534)
        return found_by(cuts)

    (outcome,) = call_forked(as_nobody, 30)
    assert isinstance(outcome, Outcome)
    assert "needs root" in untested([outcome])


def test_without_mkfs_or_fuse_the_remedy_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        with pytest.raises(UntestableError, match="Install e2fsprogs"):
            check_available(EXT4)
    monkeypatch.setattr(fuse_device, "DEVICE", str(tmp_path / "fuse"))
    with pytest.raises(UntestableError, match=f"{os.strerror(errno.ENOENT)}.*modprobe fuse"):
        check_available(EXT4)
