"""No saver deletes a whole checkpoint and keeps a damaged one, whoever found the damage."""

import gzip
import os
import re
import shutil
from contextlib import contextmanager

import pytest
import torch

import durabench
from durabench.checkpoint.rotation import Rotation
from durabench.snapshot import MultiNodeSnapshotManager, SnapshotManager
from durabench.system.processes.children import call_forked
from tests.checkpoint.damage import DAMAGE, flip
from tests.support.limited_fuse import limited_filesystem

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def state(step):
    return {"step": step, "weight": torch.full((999,), float(step))}


class Numbered:
    """A ``Saver``. It and the two classes below give the savers one interface."""

    def __init__(self, directory, max_to_keep):
        self.directory, self.saver = directory, durabench.Saver(directory, max_to_keep)

    def save(self, *steps):
        for step in steps:
            self.saver.save(state(step), step)

    def latest(self):
        return self.saver.restore()["step"]

    def file(self, step):
        return self.directory / f"iteration_{step}.pth"


class OneNode:
    def __init__(self, directory, max_to_keep):
        self.directory = directory
        self.saver = SnapshotManager(directory / "db", max_to_keep=max_to_keep)

    def save(self, *steps):
        for step in steps:
            self.saver.save(step, state(step))

    def latest(self):
        return self.saver.load_latest()[0]

    def file(self, step):
        return self.directory / f"db.{step:06d}"


class TwoNodes(OneNode):
    def __init__(self, directory, max_to_keep):
        self.directory = directory
        self.saver = MultiNodeSnapshotManager(directory, "torch", max_to_keep=max_to_keep)

    def save(self, *steps):
        for step in steps:
            self.saver.save(step, {"a": state(step), "db": state(step)})


kinds = pytest.mark.parametrize("kind", [Numbered, OneNode, TwoNodes])


def steps_in(directory):
    """The steps that any file is named after, hidden files included."""
    return sorted({int(n) for name in os.listdir(directory) for n in re.findall("[0-9]+", name)})


def falls_back(saver, to):
    with pytest.warns(UserWarning, match="Resuming from"):
        assert saver.latest() == to


@kinds
@pytest.mark.parametrize("damage", ["flipped", "torn", "deleted"])
def test_a_job_that_fell_back_keeps_what_it_resumed_from(tmp_path, kind, damage):
    kind(tmp_path, 2).save(100, 200)
    job = kind(tmp_path, 2)
    DAMAGE[damage](job.file(200))
    falls_back(job, to=100)
    job.save(150)
    assert steps_in(tmp_path) == [100, 150]
    job.save(160)
    assert steps_in(tmp_path) == [150, 160]


@kinds
def test_damage_is_remembered_until_a_later_process_needs_the_room(tmp_path, kind):
    def job(*steps):
        call_forked(lambda: kind(tmp_path, 4).save(*steps), 60)

    job(1, 2)
    flip(kind(tmp_path, 4).file(2))
    call_forked(lambda: falls_back(kind(tmp_path, 4), to=1), 60)
    job(3, 4)
    assert steps_in(tmp_path) == [1, 2, 3, 4]
    job(5)
    assert steps_in(tmp_path) == [1, 3, 4, 5]


@kinds
def test_a_running_writer_learns_of_damage_from_a_reader(tmp_path, kind):
    writer = kind(tmp_path, 2)
    writer.save(1, 2)
    # Damage on the drive itself leaves the file's size and time as they were.
    before = writer.file(2).stat()
    flip(writer.file(2))
    os.utime(writer.file(2), ns=(before.st_atime_ns, before.st_mtime_ns))
    call_forked(lambda: falls_back(kind(tmp_path, 2), to=1), 60)
    writer.save(3)
    assert steps_in(tmp_path) == [1, 3]


@kinds
def test_a_writer_that_did_not_resume_checks_what_it_inherits(tmp_path, kind):
    kind(tmp_path, 3).save(1, 2)
    job = kind(tmp_path, 3)
    flip(job.file(2))
    job.save(3)
    with pytest.warns(UserWarning, match=f"{job.file(2).name} is damaged.*will be deleted"):
        job.save(4)
    assert steps_in(tmp_path) == [1, 3, 4]


@kinds
def test_a_job_that_resumed_from_the_newest_checks_the_older_ones(tmp_path, kind):
    kind(tmp_path, 3).save(1, 2, 3)
    job = kind(tmp_path, 3)
    flip(job.file(2))
    assert job.latest() == 3
    with pytest.warns(UserWarning, match="will be deleted"):
        job.save(4)
    assert steps_in(tmp_path) == [1, 3, 4]


@kinds
@pytest.mark.parametrize(("damage", "left"), [("flipped", 1), ("torn", 1), (None, 2)])
def test_a_writer_notices_that_its_own_file_was_changed(tmp_path, recwarn, kind, damage, left):
    job = kind(tmp_path, 2)
    job.save(1, 2)
    if damage:
        DAMAGE[damage](job.file(2))
    # The filesystem's clock may not have ticked since the save.
    os.utime(job.file(2), (1, 1))
    job.save(3)
    assert steps_in(tmp_path) == [left, 3]
    assert len(recwarn) == (1 if damage else 0)


def test_another_kind_of_file_in_a_checkpoints_place_is_skipped_and_not_counted(tmp_path):
    job = Numbered(tmp_path, 2)
    job.save(1, 2)
    job.file(2).write_bytes(gzip.compress(job.file(2).read_bytes()))
    falls_back(job, to=1)
    job.save(3)
    assert steps_in(tmp_path) == [1, 2, 3]


@kinds
@pytest.mark.parametrize("cure", ["copied back", "saved again"])
def test_a_suspect_that_is_whole_again_is_kept(tmp_path, kind, cure):
    job = kind(tmp_path, 2)
    job.save(1, 2)
    flip(job.file(2))
    falls_back(job, to=1)
    flip(job.file(2)) if cure == "copied back" else job.save(2)
    job.save(3)
    assert steps_in(tmp_path) == [2, 3]
    assert not list(tmp_path.glob(".*.suspect"))


def test_a_whole_checkpoint_that_a_crash_left_unlisted_outlasts_a_damaged_one(tmp_path):
    job = Numbered(tmp_path, 2)
    job.save(1)
    (tmp_path / ".iteration_2.pth.loose").touch()
    durabench.save(state(2), job.file(2))
    flip(job.file(1))
    falls_back(job, to=2)
    job.save(3)
    assert steps_in(tmp_path) == [2, 3]


def sparse_files(directory, size_bytes, *names):
    for name in names:
        (directory / name).touch()
        os.truncate(directory / name, size_bytes)
    return {name: [directory / name] for name in names}


def test_nothing_is_read_twice_or_before_a_deletion_is_due(tmp_path):
    rotation, read = Rotation(tmp_path), []
    older = sparse_files(tmp_path, 9, "own", "newer", "older", "oldest")
    rotation.saved("own", older["own"])
    assert (rotation.to_delete(older, 4, read.append), read) == ([], [])
    for _ in range(2):
        assert (rotation.to_delete(older, 3, read.append), read) == (["oldest"], ["newer", "older"])


@pytest.mark.parametrize(("size_gib", "first", "second"), [(5, "ab", "abc"), (9, "a", "a")])
def test_one_fallback_is_always_read_and_the_rest_within_a_limit(tmp_path, size_gib, first, second):
    rotation, read = Rotation(tmp_path), []
    older = sparse_files(tmp_path, size_gib << 30, *"abcd")
    for expected in (first, second):
        assert rotation.to_delete(older, 3, read.append) == ["d"]
        assert read == list(expected)


def test_one_bad_read_does_not_condemn_a_checkpoint(tmp_path):
    failures = [durabench.DamagedCheckpointError("It fails its checksum.")]

    def verify(name):
        if failures:
            raise failures.pop()

    older = sparse_files(tmp_path, 9, "newer", "older")
    assert Rotation(tmp_path).to_delete(older, 1, verify) == ["older"]


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    with limited_filesystem(tmp_path_factory.mktemp("flaky"), refuse=()) as point:
        yield point


@pytest.fixture
def flaky(mount):
    """A directory in which ``unreadable`` works."""
    (mount / "run").mkdir()
    yield mount / "run"
    shutil.rmtree(mount / "run")


@contextmanager
def unreadable(path):
    flag = path.with_name(f"{path.name}.unreadable")
    flag.touch()
    yield
    flag.unlink()


@kinds
def test_a_read_error_gets_neither_the_file_nor_its_fallback_deleted(flaky, kind):
    job = kind(flaky, 2)
    job.save(1, 2)
    with unreadable(job.file(2)):
        falls_back(job, to=1)
        job.save(3)
    assert steps_in(flaky) == [1, 2, 3]
    job.save(4)
    assert steps_in(flaky) == [3, 4]
    job.saver.close()


def test_a_commit_that_could_not_be_read_does_not_outrank_later_saves(flaky):
    OneNode(flaky, None).save(7, 8)
    job = OneNode(flaky, None)
    with unreadable(flaky / "db.000008.commit"):
        job.save(1)
    assert job.latest() == 1
    job.saver.close()


@pytest.mark.parametrize("readable_bytes", [0, 1 << 20])
def test_a_read_error_is_not_called_damage(flaky, readable_bytes):
    path = flaky / "a.pt"
    durabench.save(torch.ones(1 << 20), path)
    path.with_name("a.pt.unreadable").write_text(str(readable_bytes))
    with pytest.raises(OSError, match=r"Input/output error.*a\.pt"):
        durabench.load(path)
