"""Loads of thousands of small tensors, which share their reads, checksum passes and huge pages."""

import io
import zipfile

import pytest
import torch

import durabench
from durabench import DamagedCheckpointError
from durabench.checkpoint.format import archive, archive_load, zip_directory
from durabench.checkpoint.io import bulk_copies
from durabench.checkpoint.io.memory import CHUNK_BYTES
from tests.checkpoint.states import described, noise

SAVERS = pytest.mark.parametrize("save", [durabench.save, torch.save], ids=["ours", "torch"])


def many(count, size_bytes):
    parts = noise(count * size_bytes).split(size_bytes)
    return {f"t{number}": part.clone() for number, part in enumerate(parts)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pt"


@SAVERS
def test_only_the_damaged_among_neighbours_are_named(path, save, monkeypatch):
    monkeypatch.setattr(archive_load, "_BATCH_BYTES", 1 << 20)
    state = many(300, 20_000)
    save(state, path)
    assert described(durabench.load(path)) == described(state)
    data = bytearray(path.read_bytes())
    ruined = ("t7", "t8", "t100", "t101", "t299")
    at = {name: data.index(state[name][:32].numpy().tobytes()) for name in ruined}
    # The same bit in two neighbours, two neighbours that change places, and the very last byte.
    for offset in (at["t7"], at["t8"], at["t299"] + 19_999):
        data[offset] ^= 1
    first, second = (slice(at[name], at[name] + 20_000) for name in ("t100", "t101"))
    data[first], data[second] = data[second], data[first]
    path.write_bytes(data)
    with pytest.raises(DamagedCheckpointError) as caught:
        durabench.load(path)
    assert caught.value.tensors == ruined


def test_a_damaged_header_of_a_long_record_ends_the_load(path):
    durabench.save({"long": noise(3 * CHUNK_BYTES)}, path)
    with path.open("r+b") as file:
        file.seek(archive.LOCAL_HEADER.size)
        file.write(b"?")
    with pytest.raises(DamagedCheckpointError, match="tensor long"):
        durabench.load(path)


def test_a_record_that_no_tensor_uses_is_verified_too(path, monkeypatch):
    monkeypatch.setattr(archive_load, "_BATCH_BYTES", 1)
    durabench.save([noise(8)], path)
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("archive/data/1", b"unused")
    assert torch.equal(durabench.load(path)[0], noise(8))
    path.write_bytes(path.read_bytes().replace(b"unused", b"Unused"))
    with pytest.raises(DamagedCheckpointError, match="record data/1"):
        durabench.load(path)


@pytest.mark.parametrize("kernel_copies", [True, False])
def test_more_records_in_one_read_than_one_call_can_copy(path, monkeypatch, kernel_copies):
    if not kernel_copies:
        monkeypatch.setattr(bulk_copies, "_copy_between_processes", None)
    state = many(1100, 40)
    durabench.save(state, path)
    assert described(durabench.load(path)) == described(state)


def test_small_tensors_own_their_memory(path):
    state = many(480, 64 << 10)
    durabench.save(state, path)
    loaded = durabench.load(path)
    for tensor in loaded.values():
        assert tensor.untyped_storage().nbytes() == 64 << 10
        assert tensor.data_ptr() % 64 == 0
    loaded.pop("t5").resize_(1 << 20).zero_()
    assert all(torch.equal(tensor, state[name]) for name, tensor in loaded.items())


@SAVERS
@pytest.mark.parametrize("zip64_from_bytes", [archive.ZIP64_FROM_BYTES, 100])
def test_the_quick_directory_is_zipfiles(save, zip64_from_bytes, monkeypatch):
    monkeypatch.setattr(archive, "ZIP64_FROM_BYTES", zip64_from_bytes)
    file = io.BytesIO()
    save(many(12, 200), file)
    directory = zip_directory.read_usual(file, len(file.getvalue()))
    with zipfile.ZipFile(file) as theirs:
        assert directory.start == theirs.start_dir
        assert list(zip(*directory[1:], strict=True)) == [
            (each.filename, each.filename.encode(), each.header_offset, each.file_size, each.CRC)
            for each in theirs.infolist()
        ]


@pytest.mark.parametrize("name", ["archive/PK\x01\x02", "archive/é"])
def test_an_unusual_directory_is_left_to_zipfile(path, name):
    durabench.save([noise(8)], path)
    with zipfile.ZipFile(path, "a") as file:
        file.writestr(name, b"other")
    with path.open("rb") as file:
        assert zip_directory.read_usual(file, path.stat().st_size) is None
    assert torch.equal(durabench.load(path)[0], noise(8))
