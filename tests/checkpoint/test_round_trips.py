import argparse
import pickle
import shutil
import subprocess
import zipfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import HealthCheck, given, settings

import durabench
from durabench.checkpoint.format import archive, archive_load
from durabench.checkpoint.io.memory import CHUNK_BYTES
from tests.checkpoint.states import DTYPES, described, noise, random_tensor, states

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_in_background(state, path):
    with durabench.BackgroundSaver() as saver:
        saver.save(state, path)


def assert_round_trips(state, folder):
    ours, background, theirs = folder / "ours.pt", folder / "background.pt", folder / "theirs.pt"
    durabench.save(state, ours)
    save_in_background(state, background)
    torch.save(state, theirs)
    expected = described(torch.load(theirs))
    assert expected == described(state)
    assert described(torch.load(ours, weights_only=True)) == expected
    assert described(torch.load(ours, weights_only=False, mmap=True)) == expected
    assert described(durabench.load(ours)) == expected
    assert described(durabench.load(theirs, weights_only=False)) == expected
    assert background.read_bytes() == ours.read_bytes()
    with zipfile.ZipFile(ours) as file:
        assert file.testzip() is None


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(state=states())
def test_random_states_come_back_as_from_torch(tmp_path, state):
    assert_round_trips(state, tmp_path)


def test_the_comparison_sees_a_changed_bit_and_lost_sharing():
    tensor = noise(64)
    changed = tensor.clone()
    changed[9] ^= 1
    assert described(tensor) == described(tensor.clone()) != described(changed)
    assert described([tensor, tensor[:]]) != described([tensor, tensor.clone()])


def test_every_dtype(tmp_path):
    assert len(DTYPES) > 20
    assert_round_trips({str(dtype): random_tensor(dtype, (3, 5)) for dtype in DTYPES}, tmp_path)


@pytest.mark.parametrize("state", [None, {}, "text", torch.tensor(3), [torch.empty(0, 4)]])
def test_states_with_little_in_them(tmp_path, state):
    assert_round_trips(state, tmp_path)


@pytest.mark.parametrize("short_bytes", [400, 90, 80, 72, 64, 0])
def test_a_chunk_may_end_anywhere_in_a_record(tmp_path, short_bytes):
    assert_round_trips([noise(CHUNK_BYTES - short_bytes), noise(9, 1)], tmp_path)


def test_large_and_small_tensors_over_many_chunks_and_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_load, "_BATCH_BYTES", 6 << 20)
    sizes = [100, (17 << 20) + 3, *[70_001] * 90, 0, 3 << 20, 5 << 20, 1]
    assert_round_trips([noise(size, seed) for seed, size in enumerate(sizes)], tmp_path)


def test_training_resumes_exactly(tmp_path):
    def fresh():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.eye(4)).pow(3).sum().backward()
        optimizer.step()

    first, second = fresh(), fresh()
    step(*first)
    durabench.save([part.state_dict() for part in first], tmp_path / "a.pt")
    saved = durabench.load(tmp_path / "a.pt")
    assert saved[0]._metadata == first[0].state_dict()._metadata
    for part, state in zip(second, saved, strict=True):
        part.load_state_dict(state)
    step(*first)
    step(*second)
    assert described(first[0].state_dict()) == described(second[0].state_dict())


@pytest.mark.parametrize("save", [durabench.save, save_in_background])
@pytest.mark.parametrize("load", [durabench.load, torch.load])
def test_tensors_that_torch_pickles_its_own_way(tmp_path, save, load):
    dense, labelled = torch.eye(4), torch.ones(2)
    labelled.label = "kept"
    scales, zeros = torch.full((4,), 0.5, dtype=torch.float64), torch.zeros(4, dtype=torch.int64)
    state = OrderedDict(
        coo=dense.to_sparse(),
        csr=dense.to_sparse_csr(),
        quantized=torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
        negated=torch.tensor([1 + 2j]).conj().imag,
        meta=torch.empty(2, 3, device="meta"),
        labelled=labelled,
        storage=torch.tensor([1, 2], dtype=torch.uint8).untyped_storage(),
    )
    save(state, tmp_path / "a.pt")
    loaded = load(tmp_path / "a.pt")
    assert torch.equal(loaded["coo"].to_dense(), dense)
    assert torch.equal(loaded["csr"].to_dense(), dense)
    assert torch.equal(loaded["quantized"].dequantize(), dense)
    assert loaded["negated"].tolist() == [-2]
    assert (loaded["meta"].is_meta, loaded["meta"].shape) == (True, (2, 3))
    assert loaded["labelled"].label == "kept"
    assert loaded["storage"].tolist() == [1, 2]


def test_other_objects_load_only_when_trusted(tmp_path):
    model = torch.nn.Linear(2, 2)
    durabench.save({"model": model, "options": argparse.Namespace(rate=3)}, tmp_path / "a.pt")
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        durabench.load(tmp_path / "a.pt")
    loaded = durabench.load(tmp_path / "a.pt", weights_only=False)
    assert torch.equal(loaded["model"].weight, model.weight)
    assert loaded["options"].rate == 3


def test_one_storage_under_two_dtypes_is_refused_as_by_torch(tmp_path):
    tensor = torch.ones(4)
    for save, name in ((torch.save, "theirs.pt"), (durabench.save, "ours.pt")):
        with pytest.raises(RuntimeError, match="same data"):
            save([tensor, tensor.view(torch.int32)], tmp_path / name)
    assert not (tmp_path / "ours.pt").exists()


def freed(**attributes):
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    vars(tensor).update(attributes)
    return tensor


@pytest.mark.parametrize("save", [durabench.save, save_in_background])
@pytest.mark.parametrize(
    "make",
    [
        freed,
        lambda: freed(label=1),
        lambda: torch.nn.Parameter(freed()),
        lambda: noise(10)[:8].view(torch.float32),
    ],
)
def test_what_would_not_load_does_not_replace_a_good_file(tmp_path, save, make):
    save("good", tmp_path / "a.pt")
    with pytest.raises(RuntimeError, match="could not be loaded again"):
        save([make()], tmp_path / "a.pt")
    assert durabench.load(tmp_path / "a.pt") == "good"


@pytest.mark.parametrize("into", [None, [torch.zeros(100)]])
def test_a_freed_tensor_from_torch_save_is_not_filled_with_stray_memory(tmp_path, into):
    torch.save([freed()], tmp_path / "a.pt")
    with pytest.raises(durabench.DamagedCheckpointError, match="without all of its memory"):
        durabench.load(tmp_path / "a.pt", into=into)


def test_zip64_fields(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "ZIP64_FROM_BYTES", 1000)
    assert_round_trips([noise(10), noise(5000), noise(10, 1)], tmp_path)
    with zipfile.ZipFile(tmp_path / "ours.pt") as file:
        assert [bool(info.extra) for info in file.infolist()[:3]] == [False, True, True]
    if shutil.which("unzip"):
        subprocess.run(["unzip", "-tq", tmp_path / "ours.pt"], check=True, timeout=60)


def test_more_records_than_a_plain_zip_can_count(tmp_path):
    records = archive.place_storages([0] * 66_000)
    with (tmp_path / "a.zip").open("wb") as file:
        file.writelines(archive.header(record) + archive.trailer(record, 0) for record in records)
        file.write(archive.directory(records, [0] * len(records)))
        assert file.tell() == archive.file_bytes(records)
    with zipfile.ZipFile(tmp_path / "a.zip") as file:
        assert file.read("archive/data/65999") == b""
