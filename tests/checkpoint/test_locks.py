"""One writer in a place, for each of the classes that keep a directory."""

import errno
import json
import os
import shutil
import signal
import time

import pytest
import torch

from durabench import FileModelLoader, Saver
from durabench.checkpoint.io import locks
from durabench.snapshot import MultiNodeSnapshotManager, SnapshotManager
from durabench.system.processes.children import call_forked, forked


def saver(place):
    writer = Saver(place)
    return lambda: writer.save({}, 1), writer.close


def model_loader(place):
    writer = FileModelLoader(torch.nn.Identity(), place, ttl=None)
    writer.start()
    return lambda: writer.save().result(60), writer.shutdown


def snapshots(place):
    writer = SnapshotManager(place / "db")
    return lambda: writer.save(1, {}), writer.close


def multi_node(place):
    writer = MultiNodeSnapshotManager(place)
    return lambda: writer.save(1, {"node": {}}), writer.close


writers = pytest.mark.parametrize("writer", [saver, model_loader, snapshots, multi_node])


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE_S", 0.05)


def contents(place):
    return {path.name: path.read_bytes() for path in place.iterdir()}


def assert_refused(save, place):
    before = contents(place)
    with pytest.raises(OSError, match="Another writer") as refusal:
        save()
    assert (refusal.value.errno, str(place) in str(refusal.value)) == (errno.EBUSY, True)
    assert contents(place) == before


@writers
def test_a_second_process_is_refused_until_the_first_is_killed(tmp_path, writer):
    def first(channel):
        save, _ = writer(tmp_path)
        save()
        channel.send("saved")
        time.sleep(60)

    save, close = writer(tmp_path)
    with forked(first) as child:
        child.receive(60)
        assert_refused(save, tmp_path)
    save()
    close()


@writers
def test_closing_lets_another_process_in(tmp_path, writer):
    def second():
        try:
            writer(tmp_path)[0]()
        except OSError as error:
            return error.errno
        return 0

    save, close = writer(tmp_path)
    save()
    assert call_forked(second, 60) == errno.EBUSY
    close()
    assert call_forked(second, 60) == 0


@writers
def test_within_a_process_the_newer_writer_takes_over_and_the_older_is_refused(tmp_path, writer):
    (older, _), (newer, close) = writer(tmp_path), writer(tmp_path)
    older()
    newer()
    assert_refused(older, tmp_path)
    newer()
    close()


def test_a_worker_that_outlives_the_job_does_not_keep_its_lock(tmp_path):
    def job(channel):
        save, _ = saver(tmp_path)
        save()
        if not os.fork():
            channel.send("the worker runs")
            time.sleep(60)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    with forked(job) as child, pytest.MonkeyPatch.context() as patch:
        patch.setattr(locks, "_PATIENCE_S", 10)
        child.channel.receive()
        saver(tmp_path)[0]()
    assert Saver(tmp_path).restore() == {}


def test_databases_of_different_names_share_a_directory(tmp_path):
    with SnapshotManager(tmp_path / "a") as a, SnapshotManager(tmp_path / "b") as b:
        for epoch in range(2):
            a.save(epoch, {"is": "a"})
            b.save(epoch + 5, {"is": "b"})
        assert (a.load_latest(), b.load_latest()) == ((1, {"is": "a"}), (6, {"is": "b"}))


def test_a_saver_notices_a_writer_that_no_lock_held_back(tmp_path):
    save, _ = saver(tmp_path)
    save()
    shutil.copy(tmp_path / "iteration_1.pth", tmp_path / "iteration_2.pth")
    index = {"all": ["iteration_1.pth", "iteration_2.pth"], "latest": "iteration_2.pth"}
    (tmp_path / "checkpoint.json").write_text(json.dumps(index))
    assert_refused(save, tmp_path)
