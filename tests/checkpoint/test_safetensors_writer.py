"""``save_safetensors`` writes the bytes that stock safetensors would, and makes them durable."""

import errno
import os

import pytest
import safetensors
import safetensors.torch as stock
import torch
from torch.testing._internal.two_tensor import TwoTensor

import durabench
from durabench.checkpoint.writer import last_receipt
from tests.checkpoint.states import DTYPES, noise, random_tensor
from tests.checkpoint.watching import watched


def written(tmp_path, tensors, metadata=None):
    durabench.save_safetensors(tensors=tensors, filename=tmp_path / "a", metadata=metadata)
    return (tmp_path / "a").read_bytes()


def stock_holds(dtype):
    try:
        stock.save({"a": random_tensor(dtype, (2,))})
    except Exception:
        return False
    return True


def test_every_dtype_gives_stocks_bytes_or_is_refused_as_by_stock(tmp_path):
    held = list(filter(stock_holds, DTYPES))
    assert {torch.bfloat16, torch.bool} < set(held) < set(DTYPES)
    tensors = {
        f"{name} {dtype}": random_tensor(dtype, shape)
        for dtype in held
        for name, shape in {'é\n"\x01\x7f': (3, 5), "Z": (0, 2), "\U0001f600": (1,)}.items()
    }
    assert written(tmp_path, tensors) == stock.save(tensors)
    transposed = {str(dtype): random_tensor(dtype, (3, 5)).t() for dtype in held}
    assert written(tmp_path, transposed)
    for dtype in set(DTYPES) - set(held):
        with pytest.raises(ValueError, match=f"cannot hold {dtype}"):
            written(tmp_path, {"a": random_tensor(dtype, (2,))})


@pytest.mark.parametrize("metadata", [None, {}, {"format": "pt é"}])
def test_metadata_and_parts_of_one_storage(tmp_path, metadata):
    flat = noise((9 << 20) + 3)
    tensors = {
        "back": flat[77:],
        "front": flat[:77],
        "": torch.tensor(7),
        "parameter": torch.nn.Parameter(torch.randn(3)),
    }
    assert written(tmp_path, tensors, metadata) == stock.save(tensors, metadata)
    assert last_receipt().phases_s.keys() >= {"serialize", "write", "file_flush", "rename"}


def test_no_tensors_and_several_keys_of_metadata(tmp_path):
    assert written(tmp_path, {}) == stock.save({})
    written(tmp_path, {"a": torch.ones(1)}, {"b": "1", "a": "2"})
    with safetensors.safe_open(tmp_path / "a", "pt") as file:
        assert file.metadata() == {"b": "1", "a": "2"}


def test_views_are_saved_by_their_values(tmp_path):
    views = {
        "transposed": torch.nn.Parameter(torch.randn(700, 900)).t(),
        "long rows": torch.randn(2, 700_000)[:, ::2],
        "expanded": torch.randn(3).expand(4, 3),
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "negated": torch.randn(1, dtype=torch.complex64).conj().imag,
    }
    if stock_holds(torch.complex64):
        views["conjugate"] = torch.randn(5, dtype=torch.complex64).conj()
    loaded = stock.load(written(tmp_path, views))
    assert [name for name, view in views.items() if not torch.equal(loaded[name], view)] == []


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


SHARED = torch.ones(4, 4)
REFUSED = {
    "share memory": (RuntimeError, lambda: {"a": SHARED, "b": SHARED}),
    "'a' and 'b' share": (RuntimeError, lambda: {"a": SHARED.t(), "b": SHARED[3]}),
    "freed": (RuntimeError, lambda: {"a": freed()}),
    "sparse": (ValueError, lambda: {"a": SHARED.to_sparse()}),
    "meta device": (ValueError, lambda: {"a": SHARED.to("meta")}),
    "plain tensor": (ValueError, lambda: {"a": TwoTensor(SHARED, SHARED)}),
    "not a tensor": (ValueError, lambda: {"a": 7}),
    "dict of tensors": (ValueError, lambda: [SHARED]),
    "keeps for itself": (ValueError, lambda: {"__metadata__": SHARED}),
    "must be a string": (TypeError, lambda: {1: SHARED}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_not_load_back_is_refused_before_any_write(tmp_path, cause):
    error, tensors = REFUSED[cause]
    with pytest.raises(error, match=cause):
        written(tmp_path, tensors())
    assert not os.listdir(tmp_path)


def test_metadata_must_be_text(tmp_path):
    with pytest.raises(TypeError, match="Convert 'step'"):
        written(tmp_path, {"a": SHARED}, {"step": 7})


def test_it_is_flushed_before_its_rename_and_stocks_is_not(tmp_path):
    def flushes_and_renames(save):
        calls, _ = watched(tmp_path, lambda: save({"a": SHARED}, tmp_path / "a"))
        return [call.action for call in calls if call.action in ("flush", "rename")]

    assert flushes_and_renames(durabench.save_safetensors) == ["flush", "rename", "flush"]
    assert "flush" not in flushes_and_renames(stock.save_file)


def test_a_failed_flush_is_raised_and_leaves_the_old_file(tmp_path):
    old = written(tmp_path, {"old": SHARED})

    def fails():
        with pytest.raises(OSError, match="Input/output"):
            written(tmp_path, {"new": SHARED})

    watched(tmp_path, fails, lambda _, call: errno.EIO if call.action == "flush" else 0)
    assert ((tmp_path / "a").read_bytes(), os.listdir(tmp_path)) == (old, ["a"])
