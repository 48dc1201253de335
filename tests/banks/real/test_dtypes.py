"""A bank takes every dtype that its file can hold, and a format saves it or refuses it at once."""

import io
import json

import pytest
import safetensors.torch
import torch

from durabench.banks.bank import Bank
from durabench.banks.checkpoints import checkpoint_spec
from durabench.banks.fingerprint import Fingerprint
from durabench.records.errors import BadInputError
from durabench.runs.strategies import resolve_all
from durabench.snippets.formats import FORMATS
from tests.support.real_checkpoints import described, one_of_each_dtype, state_of

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def of_torch():
    return one_of_each_dtype(lambda tensor: torch.save(tensor, io.BytesIO()))


def of_safetensors():
    return one_of_each_dtype(lambda tensor: safetensors.torch.save({"probe": tensor}))


@pytest.mark.parametrize(
    ("make", "write"), [(of_torch, torch.save), (of_safetensors, safetensors.torch.save_file)]
)
def test_every_dtype_is_read_bit_for_bit(tmp_path, make, write):
    state = make()
    assert {"bfloat16", "float8_e4m3fn", "bool"} < set(state)
    write(state, tmp_path / "model")
    assert described(state_of(tmp_path / "model")) == described(state)


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_dtype_of_a_format_comes_back_from_a_save(tmp_path, format_name):
    torch.save(of_safetensors() if format_name == "safetensors" else of_torch(), tmp_path / "job")
    bank = Bank(checkpoint_spec(tmp_path / "job"))
    fingerprint = Fingerprint(bank)
    (spec,) = resolve_all(["rename"], [format_name], bank.spec)
    strategy = spec.build(tmp_path, bank.spec.layout)
    bank.advance(2)
    strategy.save(bank.state, 2)
    assert fingerprint.identify(strategy.load(), range(4)).step == 2
    with bank.poisoned():
        strategy.save(bank.state, 3)
    assert fingerprint.identify(strategy.load(), range(4)).step is None


def test_a_dtype_that_the_format_lacks_is_refused_in_planning(tmp_path):
    torch.save({"w": torch.ones(2, dtype=torch.complex128)}, tmp_path / "job")
    with pytest.raises(BadInputError, match=r"cannot hold w, which is torch\.complex128"):
        resolve_all(["rename"], ["safetensors"], checkpoint_spec(tmp_path / "job"))


def test_a_dtype_that_torch_lacks_is_named(tmp_path):
    entry = {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}
    header = json.dumps({"w": entry}).encode()
    (tmp_path / "model").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with pytest.raises(BadInputError, match="dtype F6_E2M3, which torch"):
        checkpoint_spec(tmp_path / "model")
