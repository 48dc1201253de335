"""One writer in a directory that two real mounts show. A child with its own host name is another node."""

import errno
import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import durabench
from durabench import Saver
from durabench.checkpoint.io import locks
from durabench.checkpoint.io.replace import replacing
from durabench.checkpoint.runtime.libc import LIBC
from durabench.snapshot import MultiNodeSnapshotManager
from durabench.system.processes.children import call_forked, forked
from tests.support.bucket_fuse import bucket_mount

_CLONE_NEWUTS = 0x04000000


@pytest.fixture(scope="module", params=[(), ("rename",)], ids=["no-rename", "rename"])
def mounts(request, tmp_path_factory):
    bucket = tmp_path_factory.mktemp("shared") / "bucket"
    with bucket_mount(bucket, *request.param) as one, bucket_mount(bucket, *request.param) as other:
        yield one, other


with_rename = pytest.mark.parametrize("mounts", [("rename",)], ids=["rename"], indirect=True)


@pytest.fixture
def views(mounts, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE_S", 0.05)
    return [mount / tmp_path.name for mount in mounts]


def become_another_node():
    assert LIBC.unshare(_CLONE_NEWUTS) == 0
    socket.sethostname("node-b")


def on_another_node(function):
    return call_forked(lambda: (become_another_node(), function())[1], 60)


def steps(directory):
    return sorted(int(path.stem.split("_")[1]) for path in directory.glob("*.pth"))


def refusal(save):
    with pytest.raises(OSError, match="Another writer") as caught:
        save()
    assert caught.value.errno == errno.EBUSY
    return str(caught.value)


def resume_and_save(directory, step):
    saver = Saver(directory, 1)
    state = saver.restore()
    saver.save(f"b{step}", step)
    return state


@contextmanager
def writer_of_step_100(directory, start=lambda: None):
    """A process that has saved, and is killed at the end of the block."""

    def job(channel):
        start()
        saver = Saver(directory)
        saver.save("a100", 100)
        channel.send("saved")
        channel.receive()

    with forked(job) as child:
        child.receive(60)
        yield


def test_on_one_host_a_second_mount_lets_no_second_writer_in_until_the_first_is_killed(views):
    with writer_of_step_100(views[0]):
        assert "another mount" in refusal(lambda: resume_and_save(views[1], 101))
        assert steps(views[1]) == [100]
    Saver(views[1], 1).save("b1", 1)
    assert steps(views[0]) == [1]


def test_a_saver_on_another_node_does_not_delete_the_first_ones_steps(views):
    with writer_of_step_100(views[0], become_another_node):
        assert "node-b" in refusal(lambda: Saver(views[1], 1).save("b1", 1))
        assert steps(views[1]) == [100]


def test_a_load_of_the_newest_file_counts_as_a_resume(views):
    with writer_of_step_100(views[0], become_another_node):
        saver = Saver(views[1], 1)
        refusal(lambda: saver.save("b101", 101))
        assert durabench.load(views[1] / "iteration_100.pth") == "a100"
        saver.save("b101", 101)
        assert steps(views[1]) == [101]


def test_control_without_the_owner_file_it_does_delete_them(views):
    with writer_of_step_100(views[0], become_another_node):
        (views[1] / ".durabench_owner").unlink()
        Saver(views[1], 1).save("b1", 1)
        assert steps(views[1]) == [1]


def test_the_job_of_a_lost_node_resumes_without_waiting(views, monkeypatch):
    with writer_of_step_100(views[0], become_another_node):
        monkeypatch.setattr(locks, "_PATIENCE_S", 3600)
    assert call_forked(lambda: resume_and_save(views[1], 101), 60) == "a100"
    assert steps(views[1]) == [101]


def test_after_close_any_node_may_start_afresh(views):
    with Saver(views[0]) as first:
        first.save("a100", 100)
    on_another_node(lambda: Saver(views[1], 1).save("b1", 1))
    assert steps(views[0]) == [1]


@with_rename
def test_a_normal_exit_counts_as_close(views):
    job = (
        "import sys, pathlib; from durabench.checkpoint.io.locks import WriterLock\n"
        "lock = WriterLock(pathlib.Path(sys.argv[1]))\n"
        "with lock.writing(): pass"
    )
    subprocess.run([sys.executable, "-c", job, views[0]], check=True, timeout=60)
    assert json.loads((views[1] / ".durabench_owner").read_text())["closed"]


def test_a_writer_that_saved_after_our_restore_is_not_taken_over(views):
    with Saver(views[0]) as earlier:
        earlier.save("a99", 99)
    late = Saver(views[1], 1)
    assert late.restore() == "a99"
    with writer_of_step_100(views[0], become_another_node):
        assert "resume first" in refusal(lambda: late.save("b100", 100))
    assert late.restore() == "a100"
    late.save("b101", 101)


def test_a_superseded_writer_stops_even_after_its_successor_has_closed(views):
    first = Saver(views[0], 1)
    first.save("a100", 100)
    on_another_node(lambda: resume_and_save(views[1], 101))
    for _ in range(2):
        assert "node-b has taken over" in refusal(lambda: first.save("a101", 101))
    assert (steps(views[0]), Saver(views[0]).restore()) == ([101], "b101")


def test_a_writer_that_is_superseded_during_a_save_publishes_nothing(views):
    class TakesOverWhenPickled:
        def __reduce__(self):
            on_another_node(lambda: resume_and_save(views[1], 101))
            return int, ()

    first = Saver(views[0], 1)
    first.save("a100", 100)
    assert "taken over" in refusal(lambda: first.save(TakesOverWhenPickled(), 101))
    assert (steps(views[0]), Saver(views[0]).restore()) == ([101], "b101")


def test_the_lock_of_the_first_release_still_counts_in_both_directions(views):
    """That release takes an ``flock`` on the directory, and nothing else."""
    saver = Saver(views[0])
    saver.save("a1", 1)
    descriptor = os.open(views[0], os.O_RDONLY)
    try:
        with pytest.raises(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        saver.close()
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        refusal(lambda: saver.save("a2", 2))
    finally:
        os.close(descriptor)


def test_a_copy_of_a_running_jobs_directory_is_free(views):
    copy = views[0].with_name(f"{views[0].name}-copy")
    with writer_of_step_100(views[0]):
        copy.mkdir()
        for path in views[0].iterdir():
            shutil.copyfile(path, copy / path.name)
        assert resume_and_save(copy, 101) == "a100"


@with_rename
def test_snapshots_follow_the_same_rules(views):
    def second(resumes):
        manager = MultiNodeSnapshotManager(views[1], max_to_keep=1)
        if resumes:
            manager.load_latest()
        manager.save(2, {"node": {}})

    first = MultiNodeSnapshotManager(views[0])
    first.save(1, {"node": {}})
    on_another_node(lambda: refusal(lambda: second(resumes=False)))
    on_another_node(lambda: second(resumes=True))
    refusal(lambda: first.save(2, {"node": {}}))


@with_rename
def test_a_sibling_is_cleared_only_once_its_writer_is_dead(views):
    def slow(channel):
        with replacing(views[0] / "slow") as file:
            file.write(b"half")
            file.flush()
            os.fsync(file.fileno())
            channel.send("writing")
            channel.receive()

    with forked(slow) as child:
        child.receive(60)
        durabench.save(torch.ones(1), views[1] / "a")
        on_another_node(lambda: durabench.save(1, views[1] / "a"))
        assert len(os.listdir(views[1])) == 2
    durabench.save(torch.ones(1), views[1] / "a")
    assert os.listdir(views[1]) == ["a"]
