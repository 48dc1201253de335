"""The library on real clients and servers, whose client is then lost with its cache."""

import warnings

import pytest
import torch

import durabench
from durabench import BackgroundSaver, Saver
from durabench.checkpoint.files import flush_directory
from durabench.checkpoint.io.memory import CHUNK_BYTES
from durabench.system.processes.children import call_forked
from tests.support.served import served

long = pytest.mark.long


def save_in_each_way(directory, state):
    """Returns the warnings. It runs in a child, so that nothing stays open on the mount."""

    def job():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            durabench.save("old", directory / "a.pt")
            durabench.save(state, directory / "a.pt")
            with BackgroundSaver() as background:
                background.save(state, directory / "b.pt")
            saver = Saver(directory, 1)
            saver.save("old", 1)
            saver.save(state, 2)
        return [str(warning.message) for warning in caught]

    return call_forked(job, 120)


@pytest.mark.parametrize(
    "name",
    [
        "rclone:vfs-cache-mode=off",
        pytest.param("rclone:vfs-cache-mode=minimal", marks=long),
        pytest.param("s3fs", marks=long),
        pytest.param("sshfs", marks=long),
    ],
)
def test_every_save_survives_the_loss_of_its_client(tmp_path, name):
    state = torch.ones(CHUNK_BYTES + 3, dtype=torch.uint8)

    def resume():
        saver = Saver(directory, 1)
        loaded = [durabench.load(directory / file) for file in ("a.pt", "b.pt")]
        loaded.append(saver.restore())
        saver.save("next", 3)
        assert all(each.numpy().tobytes() == state.numpy().tobytes() for each in loaded)
        return saver.restore()

    with served(name, tmp_path) as service:
        directory = service.point / "job"
        assert save_in_each_way(directory, state) == []
        service.kill_client()
        service.start_client()
        assert call_forked(resume, 120) == "next"


@pytest.mark.parametrize("mode", ["writes", pytest.param("full", marks=long)])
def test_rclones_cache_is_warned_of_and_does_lose_them(tmp_path, mode):
    with served(f"rclone:vfs-cache-mode={mode},vfs-write-back=1h", tmp_path) as service:
        (warning,) = save_in_each_way(service.point / "job", "new")
        assert "--vfs-cache-mode off" in warning
        service.kill_client()
        service.start_client()
        assert call_forked(Saver(service.point / "job").restore, 120) is None


@pytest.mark.parametrize(("flushes_again", "expected"), [(True, "new"), (False, "old")])
def test_on_sshfs_the_second_flush_is_what_survives_the_servers_power_cut(
    tmp_path, flushes_again, expected
):
    def save_new():
        if flushes_again:
            durabench.save("new", path)
            return
        durabench.save("new", staged := path.with_name("staged"))
        staged.rename(path)
        flush_directory(path.parent)

    with served("sshfs", tmp_path) as service:
        path = service.point / "a.pt"
        call_forked(lambda: durabench.save("old", path), 120)
        service.flush_server()
        call_forked(save_new, 120)
        service.kill_client()
        service.cut_power(after_commit=False)
        service.start_client()
        assert call_forked(lambda: durabench.load(path), 120) == expected
