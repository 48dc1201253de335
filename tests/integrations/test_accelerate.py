"""The durable ``Accelerator`` in real runs."""

import importlib
import os
from pathlib import Path

import pytest
import torch

from durabench.system.processes.groups import call_group
from tests.integrations import jobs
from tests.integrations.jobs import forked, names, run

accelerate = pytest.importorskip("accelerate")
integration = importlib.import_module("durabench.integrations.accelerate")
importlib.import_module("torch._dynamo")
Accelerator, STOCK = integration.Accelerator, accelerate.Accelerator


class Job:
    """A model whose one weight says which save it came from."""

    def __init__(self, kind, project=None, **settings):
        configuration = accelerate.utils.ProjectConfiguration(
            project and str(project), automatic_checkpoint_naming=bool(project), **settings
        )
        self.accelerator = kind(cpu=True, project_config=configuration)
        self.model = torch.nn.Linear(1, 1, bias=False)
        self.accelerator.prepare(self.model, torch.optim.SGD(self.model.parameters()))

    def save(self, *values, folder=None):
        for value in values:
            self.model.weight.data.fill_(value)
            self.accelerator.save_state(folder)

    def load(self, folder=None):
        self.accelerator.load_state(folder)
        return self.model.weight.item()


def test_a_damaged_checkpoint_is_passed_over_and_never_outlives_a_whole_one(tmp_path):
    run(lambda: Job(STOCK, tmp_path).save(0, 1))
    os.truncate(tmp_path / "checkpoints/checkpoint_1/model.safetensors", 0)
    assert "Error" in run(lambda: Job(STOCK, tmp_path).load())

    def resume():
        job = Job(Accelerator, tmp_path, total_limit=2)
        return job.load(), job.save(2)

    (value, _), warned = forked(resume)
    assert value == 0
    assert "checkpoint_1/model.safetensors is damaged" in warned
    assert names(tmp_path / "checkpoints") == ["checkpoint_0", "checkpoint_2"]
    assert run(lambda: Job(STOCK, tmp_path).load()) == 2


def test_a_job_that_forgot_to_resume_deletes_nothing(tmp_path):
    assert "no checkpoint yet" in run(lambda: Job(Accelerator, tmp_path).load())
    run(lambda: Job(Accelerator, tmp_path).save(7))
    assert "already exists" in run(lambda: Job(Accelerator, tmp_path, total_limit=1).save(8))
    assert run(lambda: Job(Accelerator, tmp_path).load()) == 7


def test_a_named_folder_is_replaced_but_keeps_the_users_own_files(tmp_path):
    folder = tmp_path / "state"
    run(lambda: Job(Accelerator).save(1, 2, folder=folder))
    (folder / "notes.txt").write_text("mine")
    run(lambda: Job(Accelerator).save(3, folder=folder))
    assert run(lambda: Job(STOCK).load(folder)) == 3
    assert (folder / "notes.txt").read_text() == "mine"
    assert names(tmp_path) == ["state"]
    (folder / "random_states_0.pkl").unlink()
    assert run(lambda: Job(STOCK).load(folder)) == 3
    assert "lacks random_states_0.pkl" in run(lambda: Job(Accelerator).load(folder))


def test_it_saves_into_the_working_directory_with_any_file_from_a_hook(tmp_path):
    def save_here():
        os.chdir(tmp_path)
        job = Job(Accelerator)
        job.accelerator.register_save_state_pre_hook(
            lambda models, weights, folder: Path(folder, "index.bin").write_bytes(bytes(8))
        )
        job.save(1, 2, folder=".")
        return job.load("."), os.getcwd()

    assert run(save_here) == (2, str(tmp_path))


def test_two_ranks_publish_one_folder_and_a_call_by_one_alone_is_an_error(tmp_path):
    def rank_of(rank):
        jobs.as_under_torchrun(rank)
        job = Job(Accelerator, tmp_path, total_limit=1)
        job.save(1, 2)
        job.model.weight.data.zero_()
        value = job.load()
        integration._ROLL_CALL_S = 0.2
        if rank == 0:
            with pytest.raises(RuntimeError, match="Call it on all of them"):
                job.save(3)
        return value

    assert call_group(2, rank_of, jobs.LIMIT_S) == [2, 2]
    assert names(tmp_path / "checkpoints") == ["checkpoint_1"]
    assert "random_states_1.pkl" in names(tmp_path / "checkpoints/checkpoint_1")


def test_a_copy_for_each_node_is_refused(tmp_path):
    assert "save_on_each_node" in run(lambda: Job(Accelerator, tmp_path, save_on_each_node=True))
