import argparse
import os
import pathlib

import pytest
import torch
from safetensors.torch import save_file

from durabench.banks.bank import Bank
from durabench.banks.checkpoints import checkpoint_spec
from durabench.banks.fingerprint import Fingerprint
from durabench.records.errors import BadInputError

WEIGHTS = {
    "w": torch.arange(35.0).reshape(7, 5).t(),
    "half": torch.ones(9, dtype=torch.bfloat16),
    "mask": torch.tensor([True, False, True]),
    "count": torch.tensor(7),
    "none": torch.empty(0, 3),
}


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_step_zero_is_the_real_weights_and_the_file_is_untouched(tmp_path):
    path = tmp_path / "job.pt"
    torch.save(
        {"model": WEIGHTS, "moments": [torch.ones(2)], "args": argparse.Namespace(a=1)}, path
    )
    before = path.read_bytes()
    bank = Bank(checkpoint_spec(path))
    assert list(bank.state) == [*(f"model.{name}" for name in WEIGHTS), "moments.0"]
    assert all(torch.equal(bank.state[f"model.{name}"], real) for name, real in WEIGHTS.items())
    fingerprint = Fingerprint(bank)
    bank.advance(3)
    assert fingerprint.identify(bank.state, range(5)).step == 3
    assert set(bank.state["model.mask"].view(torch.uint8).tolist()) <= {0, 1}
    assert path.read_bytes() == before


def test_a_model_folder_counts_its_weights_once_and_shards_by_rows(tmp_path):
    save_file({"a": torch.arange(10.0)}, tmp_path / "model-1.safetensors")
    save_file({"b": torch.ones(4)}, tmp_path / "model-2.safetensors")
    torch.save({"a": torch.zeros(10)}, tmp_path / "pytorch_model.bin")
    spec = checkpoint_spec(tmp_path)
    assert list(spec.layout) == ["a", "b"]
    pieces = [Bank(spec.shard(rank, 3)).state[f"rank{rank}.a"] for rank in range(3)]
    assert torch.equal(torch.cat(pieces), torch.arange(10.0))


@pytest.mark.parametrize("function", [pathlib.Path.touch, os.mkdir])
def test_its_pickle_is_never_run(tmp_path, function):
    witness, path = tmp_path / "ran", tmp_path / "job.pt"
    torch.save({"w": torch.ones(3), "trap": Calls(function, witness)}, path)
    assert list(Bank(checkpoint_spec(path)).state) == ["w"]
    assert not witness.exists()
    torch.load(path, weights_only=False)
    assert witness.exists()


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.pt", None, "does not exist"),
        ("a.pt", b"", "Cannot read"),
        ("a.safetensors", b"version https", "Cannot read"),
        ("", None, "no tensors"),
    ],
)
def test_what_is_no_checkpoint_is_refused(tmp_path, name, data, words):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(BadInputError, match=words):
        checkpoint_spec(tmp_path / name)
