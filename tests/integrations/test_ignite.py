"""The durable ``DiskSaver`` and ``ModelCheckpoint`` under ignite's real handlers."""

import importlib
import threading

import pytest
import torch

from durabench import DamagedCheckpointError
from durabench.system.processes.groups import call_group
from tests.integrations import jobs
from tests.integrations.jobs import names

handlers = pytest.importorskip("ignite.handlers")
engines = importlib.import_module("ignite.engine")
ours = importlib.import_module("durabench.integrations.ignite")


class Thing:
    value = torch.ones(64)

    def state_dict(self):
        return {"value": self.value}


def at_step(step):
    engine = engines.Engine(lambda engine, batch: None)
    engine.state.iteration = step
    return engine


@pytest.mark.parametrize(
    ("package", "left"), [(ours, ["a_1.pt", "b_2.pt"]), (handlers, ["b_2.pt"])]
)
def test_a_failed_save_deletes_nothing_even_when_another_handler_succeeds(package, left, tmp_path):
    saver, thing = package.DiskSaver(tmp_path), Thing()
    first = handlers.Checkpoint({"a": thing}, saver)
    second = handlers.Checkpoint({"b": Thing()}, saver)
    first(at_step(1))
    thing.value = threading.Lock()
    with pytest.raises(TypeError):
        first(at_step(2))
    second(at_step(2))
    assert names(tmp_path) == left


def test_a_name_that_is_used_again_is_not_deleted(tmp_path):
    thing = Thing()
    handler = ours.ModelCheckpoint(tmp_path, filename_pattern="{name}.{ext}")
    for step in (1, 2):
        thing.value = step
        handler(at_step(step), {"model": thing})
    assert torch.load(handler.last_checkpoint) == {"value": 2}
    with pytest.raises(ValueError, match=r"model\.pt\. Give the prefix"):
        handler.save_handler.latest()


def test_latest_is_the_highest_number_that_is_whole(tmp_path):
    saver = ours.DiskSaver(tmp_path)
    assert saver.latest() is None
    handler = handlers.Checkpoint({"model": Thing()}, saver, n_saved=2)
    for step in (8, 9, 10):
        handler(at_step(step))
    assert names(tmp_path) == ["model_10.pt", "model_9.pt"]
    assert saver.latest() == saver.latest("model_") == tmp_path / "model_10.pt"
    jobs.flip_a_tensors_bit(tmp_path / "model_10.pt")
    with pytest.warns(UserWarning, match="model_10.pt is damaged"):
        assert saver.latest() == tmp_path / "model_9.pt"
    (tmp_path / "model_9.pt").write_bytes(bytes(100))
    with pytest.raises(DamagedCheckpointError, match="none can be restored"):
        saver.latest()


def test_latest_never_says_that_there_is_none_beside_a_checkpoint(tmp_path):
    saver = ours.DiskSaver(tmp_path)
    saver({}, "model_3.pth")
    assert saver.latest() == saver.latest("model_") == tmp_path / "model_3.pth"
    saver({}, "best_3_accuracy=0.5.pt")
    with pytest.raises(ValueError, match="not named by a number"):
        saver.latest("best_")


def test_with_two_ranks_only_the_chosen_one_writes(tmp_path):
    def rank_of(rank):
        jobs.as_under_torchrun(rank)
        thing = Thing()
        thing.value = rank
        handler = ours.ModelCheckpoint(tmp_path, save_on_rank=1, require_empty=False)
        for step in (1, 2):
            handler(at_step(step), {"model": thing})

    call_group(2, rank_of, jobs.LIMIT_S)
    assert [torch.load(path) for path in tmp_path.glob("*")] == [{"value": 1}]
