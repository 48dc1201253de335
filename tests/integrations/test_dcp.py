"""The durable ``FileSystemWriter`` under dcp's real ``save``, ``async_save`` and ``load``."""

import os
import resource
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp

from durabench.integrations.dcp import FileSystemWriter, latest
from durabench.system.processes.children import call_forked
from durabench.system.processes.groups import call_group
from tests.integrations.jobs import LIMIT_S, names
from tests.support.limited_fuse import limited_filesystem

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(value, writer, key="weight", **options):
    dcp.save({key: torch.full((4096,), float(value))}, storage_writer=writer, **options)


def load(folder, key="weight"):
    state = {key: torch.zeros(4096)}
    dcp.load(state, checkpoint_id=folder)
    return state[key].mean().item()


@pytest.mark.parametrize("place", ["local", "fuse"])
def test_a_folder_is_replaced_and_keeps_the_users_own_files(place, tmp_path):
    def replace(directory):
        folder = directory / "checkpoint"
        save(1, dcp.FileSystemWriter(folder))
        save(2, FileSystemWriter(folder))
        (folder / "notes.txt").write_text("mine")
        save(3, FileSystemWriter(folder))
        assert load(folder) == 3
        assert [os.path.splitext(name)[1] for name in names(folder)] == ["", ".distcp", ".txt"]
        assert names(directory) == ["checkpoint"]
        assert dcp.FileSystemReader(folder).read_metadata().storage_meta.checkpoint_id == folder

    if place == "local":
        replace(tmp_path)
    else:
        with limited_filesystem(tmp_path, refuse=()) as mount:
            replace(mount)


def test_latest_passes_over_damage_and_keep_counts_only_whole_ones(tmp_path):
    assert latest(tmp_path / "none") is None
    for step in (8, 9, 10):
        save(step, FileSystemWriter(tmp_path / f"step-{step}", keep=2))
    assert load(latest(tmp_path)) == 10
    os.truncate(next(tmp_path.glob("step-10/*.distcp")), 1000)
    (tmp_path / "step-11").mkdir()
    (tmp_path / "step-11/.metadata").touch()
    with pytest.warns(UserWarning, match="metadata is damaged.*cut short"):
        assert load(latest(tmp_path, "step-")) == 9
    save(12, FileSystemWriter(tmp_path / "step-12", keep=2))
    assert names(tmp_path) == ["step-12", "step-9"]


def test_keep_deletes_nothing_that_is_not_a_checkpoint(tmp_path):
    (tmp_path / "1").mkdir()
    for name in ("1/notes.txt", "2"):
        (tmp_path / name).write_text("mine")
    for step in (100, 200):
        save(step, FileSystemWriter(tmp_path / str(step), keep=1))
    assert names(tmp_path) == ["1", "2", "200"]


def test_what_would_bypass_it_is_refused_and_leaves_nothing(tmp_path):
    def refused(words, writer, **options):
        with pytest.raises((dcp.CheckpointException, NotImplementedError), match=words):
            save(1, writer, **options)

    writer = FileSystemWriter(tmp_path / "a")
    refused("collectives", writer, use_collectives=False)
    refused("plan_caching", writer, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))
    refused("end in a number", FileSystemWriter(tmp_path / "a", keep=1))
    with pytest.raises(NotImplementedError, match="the URL"):
        FileSystemWriter("memory://a")
    assert names(tmp_path) == []


def test_a_failure_on_a_writer_thread_leaves_the_old_checkpoint(tmp_path):
    def save_without_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
        state = {"weight": torch.zeros(4096), "small": torch.zeros(1)}
        with pytest.raises(dcp.CheckpointException):
            dcp.save(state, storage_writer=FileSystemWriter(tmp_path / "a", thread_count=2))

    save(1, FileSystemWriter(tmp_path / "a"))
    call_forked(save_without_room, LIMIT_S)
    assert (load(tmp_path / "a"), names(tmp_path)) == (1, ["a"])


def test_two_ranks_save_in_the_background_and_one_failure_publishes_nothing(tmp_path):
    def rank_of(rank):
        key = f"rank{rank}"
        for step in (1, 2, 3):
            state = {key: torch.full((4096,), 10.0 * rank + step)}
            writer = FileSystemWriter(tmp_path / f"step-{step}", keep=2)
            saving = dcp.async_save(state, storage_writer=writer)
            saving.result()
        if rank == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
        with pytest.raises(dcp.CheckpointException):
            save(4, FileSystemWriter(tmp_path / "step-4", keep=1), key)
        return load(latest(tmp_path), key)

    assert call_group(2, rank_of, LIMIT_S) == [3, 13]
    latest(tmp_path)
    assert names(tmp_path) == ["step-2", "step-3"]
