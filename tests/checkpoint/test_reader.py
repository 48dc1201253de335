import gc
import io
import os
import pickle
import weakref
import zipfile
from collections import namedtuple

import pytest
import torch

import durabench
from durabench import DamagedCheckpointError
from durabench.checkpoint.format import trees
from tests.checkpoint.states import described, noise

SMALL = {"a": noise(24), "b": [noise(24, 1)], "step": 7}
SAVERS = pytest.mark.parametrize("save", [durabench.save, torch.save], ids=["ours", "torch"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pt"


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def damaged_copies(whole):
    for offset in range(len(whole)):
        yield whole[:offset] + bytes([whole[offset] ^ 1 << offset % 8]) + whole[offset + 1 :]
    for offset in range(0, len(whole), 16):
        yield whole[:offset]
        yield (whole[:offset] + bytes(64) + whole[offset + 64 :])[: len(whole)]


@SAVERS
def test_damage_anywhere_raises_or_changes_nothing(path, save):
    save(SMALL, path)
    raised, expected = 0, described(SMALL)
    for data in damaged_copies(path.read_bytes()):
        overwrite(path, 0, data)
        os.truncate(path, len(data))
        try:
            assert described(durabench.load(path)) == expected
        except DamagedCheckpointError:
            raised += 1
    assert raised > 500


@SAVERS
@pytest.mark.parametrize("size_bytes", [5000, 9 << 20])
def test_names_the_damaged_tensor_that_torch_load_returns_in_silence(path, save, size_bytes):
    state = {"good": noise(size_bytes), "optimizer": [{"moment": noise(size_bytes, 1)}]}
    save(state, path)
    last_bytes = state["optimizer"][0]["moment"][-512:].numpy().tobytes()
    overwrite(path, path.read_bytes().index(last_bytes), bytes(512))
    assert described(torch.load(path)) != described(state)
    for into in (None, {"good": torch.empty_like(state["good"])}):
        with pytest.raises(DamagedCheckpointError, match=r"a\.pt .* optimizer/0/moment") as caught:
            durabench.load(path, into=into)
        assert pickle.loads(pickle.dumps(caught.value)).tensors == ("optimizer/0/moment",)


def test_a_cut_file_does_not_pass_for_a_checkpoint_inside_it(path):
    inner = io.BytesIO()
    torch.save(SMALL, inner)
    durabench.save(torch.frombuffer(bytearray(inner.getvalue()), dtype=torch.uint8), path)
    os.truncate(path, 64 + len(inner.getvalue()))
    assert zipfile.is_zipfile(path)
    with pytest.raises(DamagedCheckpointError):
        durabench.load(path)


def test_a_missing_file_is_not_damage(path):
    with pytest.raises(FileNotFoundError):
        durabench.load(path)


def test_a_pickle_runs_only_when_trusted(path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    durabench.save([MakesAFolder(), noise(8)], path)
    for into in (None, [None, noise(8)]):
        with pytest.raises(pickle.UnpicklingError):
            durabench.load(path, into=into)
    assert not path.with_name("ran").exists()
    durabench.load(path, weights_only=False)
    assert path.with_name("ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_files_without_checksums_load_with_a_warning(path, zipped):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(SMALL, path, _use_new_zipfile_serialization=zipped)
    finally:
        torch.serialization.set_crc32_options(True)
    with pytest.warns(UserWarning, match="without checksums"):
        assert described(durabench.load(path)) == described(SMALL)


def test_a_checkpoint_that_a_zip_tool_compressed(path):
    state = {**SMALL, "zeros": torch.zeros(3 << 19), "empty": torch.empty(0)}
    durabench.save(state, path)
    packed = path.with_name("packed.pt")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert described(durabench.load(packed)) == described(state)


@pytest.mark.parametrize(
    "where",
    [
        "meta",
        torch.device("meta"),
        {"cpu": "meta"},
        lambda storage, _: torch.UntypedStorage(len(storage), device="meta"),
    ],
)
def test_map_location(path, where):
    durabench.save(SMALL, path)
    assert durabench.load(path, where)["a"].is_meta


def test_loaded_tensors_are_ordinary_and_independent(path):
    durabench.save({"a": torch.ones(4), "b": torch.ones(4), "c": torch.ones(4)}, path)
    gc.disable()
    try:
        loaded = durabench.load(path)
        path.unlink()
        assert loaded["a"].add_(1).resize_(1000)[:4].tolist() == [2] * 4
        assert loaded["b"].share_memory_().numpy().tolist() == [1] * 4
        storage = weakref.ref(loaded.pop("c").untyped_storage())
        assert storage() is None
    finally:
        gc.enable()


@SAVERS
def test_loads_into_a_model_and_returns_the_rest(path, save):
    saved, model = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    save({"model": saved.state_dict(), "extra": noise(8), "step": 7}, path)
    address, stale = model.weight.data_ptr(), model.weight.pow(2).sum()
    loaded = durabench.load(path, into={"model": dict(model.named_parameters())})
    assert described(model.state_dict()) == described(saved.state_dict())
    assert loaded["model"]["weight"] is model.weight
    assert (model.weight.data_ptr(), loaded["step"]) == (address, 7)
    assert torch.equal(loaded["extra"], noise(8))
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def test_loads_into_views_and_touches_nothing_around_them(path):
    square, flat = torch.arange(4.0).view(2, 2), torch.zeros(8)
    durabench.save((square, square, square.t(), square[1], square + 1), path)
    into = (
        torch.zeros(2, 2),
        torch.zeros(2, 2),
        torch.zeros(2, 2),
        flat[2:4],
        torch.zeros(2, 2).t(),
    )
    loaded = durabench.load(path, into=into)
    for got, target, saved in zip(loaded, into, torch.load(path), strict=True):
        assert got is target
        assert torch.equal(target, saved)
    assert flat.tolist() == [0, 0, 2, 3, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"c": noise(24)}, "c is not in the checkpoint"),
        ({"b": [noise(25)]}, r"b/0 was saved as torch.uint8 \[24\], not torch.uint8 \[25\]"),
        ({"b": [torch.zeros(24)]}, "not torch.float32"),
        ({"b": [noise(24).to("meta")]}, "meta device"),
    ],
)
def test_a_mismatch_is_refused_before_anything_is_loaded(path, wrong, message):
    durabench.save(SMALL, path)
    untouched = torch.zeros(24, dtype=torch.uint8)
    with pytest.raises(ValueError, match=message):
        durabench.load(path, into={"a": untouched, **wrong})
    assert not untouched.any()


def test_a_module_is_not_quietly_left_unloaded(path):
    durabench.save(SMALL, path)
    for into in (torch.nn.Linear(1, 1), {"a": noise(24), "b": torch.nn.Linear(1, 1)}):
        with pytest.raises(ValueError, match=r"state_dict\(\)"):
            durabench.load(path, into=into)


def test_trees_may_hold_named_tuples_and_themselves():
    tree, new = [namedtuple("Pair", "a b")(1, noise(1))], noise(2)
    tree.append(tree)
    ((place, _),) = trees.tensors(tree)
    assert trees.replace(tree, place, new)[0].b is new


def test_into_refuses_what_would_load_nothing(path):
    model = torch.nn.Linear(2, 2)
    trained, fresh = (torch.optim.Adam(model.parameters()) for _ in range(2))
    model(torch.ones(2)).sum().backward()
    trained.step()
    durabench.save({"model": model.state_dict(), "adam": trained.state_dict()}, path)
    for slip in (model.state_dict, model.named_parameters(), model.state_dict().items()):
        with pytest.raises(ValueError, match="Give a dict"):
            durabench.load(path, into={"model": slip})
    with pytest.raises(ValueError, match="load_state_dict"):
        durabench.load(path, into={"adam": fresh.state_dict()})
    assert durabench.load(path, into={"adam": trained.state_dict()})["adam"]["state"]
