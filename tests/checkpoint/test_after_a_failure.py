"""A job that logs a failed save and trains on must be able to save again with the same writer."""

import errno
import itertools
import os
import resource
from contextlib import suppress

import pytest
import torch

from durabench import FileModelLoader, Saver
from durabench.snapshot import MultiNodeSnapshotManager
from durabench.system.processes.children import call_forked
from tests.checkpoint.watching import watched


def saver(directory):
    writer = Saver(directory, 3)
    return lambda step: writer.save({"step": step}, step), lambda: writer.restore()["step"]


def snapshots(directory):
    writer = MultiNodeSnapshotManager(directory, max_to_keep=3)
    return lambda step: writer.save(step, {"node": {}}), lambda: writer.load_latest()[0]


def model_loader(directory):
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    writer = FileModelLoader(model, directory, ttl=None)
    writer.start()

    def save(step):
        model.weight.fill_(step)
        try:
            future = writer.save()
        except OSError:
            # An earlier save's failure is raised once, and the caller then tries again.
            future = writer.save()
        future.result(60)

    return save, lambda: int(writer.load(writer.latest())["weight"])


@pytest.mark.filterwarnings("ignore:An old")
@pytest.mark.parametrize(
    ("writer", "checkpoints"), [(saver, "*.pth"), (snapshots, "node.*"), (model_loader, "model_*")]
)
def test_a_full_disk_after_an_old_checkpoint_was_deleted_by_hand(tmp_path, writer, checkpoints):
    """Each call of the third save fails in turn."""

    def attempt(failing):
        directory = tmp_path / str(failing)
        directory.mkdir()
        calls_of_third_save = []

        def job():
            save, latest = writer(directory)
            save(1)
            save(2)
            min(directory.glob(checkpoints)).unlink()
            (directory / "full").mkdir()
            with suppress(OSError):
                save(3)
            (directory / "full").rmdir()
            save(4)
            return latest()

        def answer(number, call):
            if not (directory / "full").exists() or call.paths == ("full",):
                return 0
            calls_of_third_save.append(call)
            return errno.ENOSPC if len(calls_of_third_save) == failing else 0

        assert watched(directory, job, answer)[1] == "4"
        return len(calls_of_third_save) >= failing

    assert len(list(itertools.takewhile(attempt, itertools.count(1)))) >= 4


def test_a_saver_whose_first_save_could_not_read_the_index(tmp_path):
    with Saver(tmp_path) as earlier:
        earlier.save({"step": 1}, 1)
    index, aside = tmp_path / "checkpoint.json", tmp_path / "aside"
    save, latest = saver(tmp_path)
    index.rename(aside)
    index.mkdir()
    with pytest.raises(IsADirectoryError):
        save(2)
    index.rmdir()
    aside.rename(index)
    save(3)
    assert latest() == 3


@pytest.mark.parametrize("writer", [saver, snapshots, model_loader])
def test_a_first_save_that_got_the_lock_but_could_not_look_at_the_directory(tmp_path, writer):
    def earlier_job():
        writer(tmp_path)[0](1)
        # Its clock was ahead, so only a look at its files gives the next model a later name.
        for path in tmp_path.glob("model_*"):
            path.rename(tmp_path / f"model_{9 * 10**18:020d}.pth.tar")

    def job():
        save, latest = writer(tmp_path)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        os.close(free_descriptor := os.open(tmp_path, os.O_RDONLY))
        resource.setrlimit(resource.RLIMIT_NOFILE, (free_descriptor + 1, limits[1]))
        with pytest.raises(OSError, match="Too many open files"):
            save(2)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        save(3)
        return latest()

    call_forked(earlier_job, 60)
    assert call_forked(job, 60) == 3


def test_saves_that_are_killed_again_and_again_leave_no_pile(tmp_path):
    def before_the_index(number, call):
        return "kill" if call.action == "rename" and "checkpoint.json" in call.paths else 0

    with Saver(tmp_path, 2) as first:
        first.save({"step": 0}, 0)
    for step in range(1, 5):
        watched(tmp_path, lambda n=step: Saver(tmp_path, 2).save({"step": n}, n), before_the_index)
    assert sorted(path.name for path in tmp_path.glob("*.pth")) == [
        "iteration_0.pth",
        "iteration_4.pth",
    ]
    assert Saver(tmp_path).restore() == {"step": 0}
