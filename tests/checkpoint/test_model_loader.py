import os
import pickle
import threading
import time
from pathlib import Path

import pytest
import torch

from durabench import DamagedCheckpointError, FileModelLoader, FileModelStorage
from durabench.system.processes.children import call_forked
from tests.checkpoint.damage import flip
from tests.checkpoint.watching import watched


@pytest.fixture
def model():
    return torch.nn.Linear(64, 64).requires_grad_(False)


def gone(path):
    deadline_s = time.monotonic() + 30
    while os.path.exists(path) and time.monotonic() < deadline_s:
        time.sleep(0.01)
    return not os.path.exists(path)


def test_calls_back_with_a_storage_that_any_loader_can_load(tmp_path, model):
    loader, called = FileModelLoader(model=model, dirname=tmp_path / "new", ttl=None), []
    assert loader.latest() is None
    loader.start()
    storage = loader.save(called.append).result(60)
    loader.shutdown()
    assert called == [storage] == [loader.latest()]
    assert isinstance(storage, FileModelStorage)
    sent = pickle.loads(pickle.dumps(storage))
    for state in (FileModelLoader(None, tmp_path).load(sent), torch.load(storage.path)):
        assert torch.equal(state["weight"], model.weight)
        model.load_state_dict(state)


def test_saves_return_while_the_writer_is_held_up_and_each_has_its_own_step(tmp_path, model):
    holding, go, called = threading.Event(), threading.Event(), []

    def hold(storage):
        holding.set()
        assert go.wait(60)

    with FileModelLoader(model, tmp_path, ttl=None) as loader:
        loader.save(hold)
        assert holding.wait(60)
        futures = []
        for step in range(5):
            model.weight.fill_(step)
            futures.append(loader.save(called.append))
        model.weight.fill_(-1)
        assert not any(future.done() for future in futures)
        go.set()
    assert called == [future.result(0) for future in futures]
    assert [loader.load(each)["weight"].unique().item() for each in called] == [0, 1, 2, 3, 4]


def test_the_callback_comes_after_both_flushes(tmp_path, model):
    def save():
        with FileModelLoader(model, tmp_path, ttl=None) as loader:
            loader.save(lambda storage: (tmp_path / "called").mkdir())

    calls, _ = watched(tmp_path, save)
    order = [call.action for call in calls if call.action in ("flush", "rename")]
    assert (order, calls[-1].paths) == (["flush", "rename", "flush"], ("called",))


def test_a_file_goes_after_its_ttl_even_once_shut_down(tmp_path, model):
    with FileModelLoader(model, tmp_path, ttl=None) as loader:
        kept = loader.save().result(60)
    began_s, there = time.monotonic(), []
    with FileModelLoader(model, tmp_path, ttl=0.3) as loader:
        storage = loader.save(lambda each: there.append(os.path.exists(each.path))).result(60)
    assert gone(storage.path)
    assert time.monotonic() - began_s >= 0.3
    assert (there, loader.latest()) == ([True], kept)
    with pytest.raises(FileNotFoundError, match="expired"):
        loader.load(storage)


def test_the_next_writer_deletes_what_a_dead_one_left_to_expire(tmp_path, model):
    def save(ttl):
        with FileModelLoader(model, tmp_path, ttl) as loader:
            return loader.save().result(60).path

    old, young = (call_forked(lambda: save(1000), 60) for _ in range(2))
    os.utime(old, (0, 0))
    save(None)
    assert gone(old)
    assert os.path.exists(young)


@pytest.mark.parametrize("then", ["save", "shutdown"])
def test_a_failed_write_is_raised_once_and_never_called_back(tmp_path, model, then):
    def save():
        loader, called, heard = FileModelLoader(model, tmp_path), [], []
        loader.start()
        heard.append(loader.save(called.append).exception(60).errno)
        try:
            getattr(loader, then)()
        except OSError as error:
            heard.append(error.errno)
        loader.shutdown()
        return heard, called

    _, output = watched(tmp_path, save, lambda number, call: 28 if call.action == "flush" else 0)
    assert (output, os.listdir(tmp_path)) == ("([28, 28], [])", [])


@pytest.mark.parametrize("then", ["save", "shutdown"])
def test_a_callbacks_failure_is_raised_too(tmp_path, model, then):
    with FileModelLoader(model, tmp_path, ttl=None) as loader:
        assert isinstance(loader.save(lambda storage: 1 / 0).exception(60), ZeroDivisionError)
        with pytest.raises(ZeroDivisionError, match="which was saved"):
            getattr(loader, then)()
    assert len(os.listdir(tmp_path)) == 1


def test_a_damaged_file_is_named(tmp_path, model):
    with FileModelLoader(model, tmp_path, ttl=None) as loader:
        path = Path(loader.save().result(60).path)
    flip(path)
    with pytest.raises(DamagedCheckpointError, match=path.name):
        loader.load(loader.latest())


def test_no_setting_makes_it_run_a_files_code(tmp_path, model, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"weight": MakesAFolder()}, tmp_path / "model.pt")
    with pytest.raises(pickle.UnpicklingError):
        FileModelLoader(model, tmp_path).load(FileModelStorage(tmp_path / "model.pt"))
    assert not (tmp_path / "ran").exists()


def test_misuse(tmp_path, model):
    for ttl in (-1, float("nan")):
        with pytest.raises(ValueError, match="ttl"):
            FileModelLoader(model, tmp_path, ttl)
    loader = FileModelLoader(model, tmp_path)
    with pytest.raises(RuntimeError, match=r"start\(\)"):
        loader.save()
    with loader, pytest.raises(TypeError, match="callback"):
        loader.save("path")
    (tmp_path / "file").touch()
    with FileModelLoader(model, tmp_path / "file") as loader, pytest.raises(OSError, match="file"):
        loader.save()
