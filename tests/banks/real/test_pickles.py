"""One file that torch wrote, holding whatever people put in one."""

import argparse
import collections
import dataclasses
import enum
import functools
import gzip
import importlib
import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from durabench.banks.bank import Bank
from durabench.banks.checkpoints import checkpoint_spec
from durabench.records.errors import BadInputError
from durabench.records.sizes import MIB
from durabench.system.processes.children import call_forked
from tests.support.real_checkpoints import described, notes_of, state_of, storage_bytes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
W = torch.arange(24.0).reshape(6, 4)
Pair = collections.namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "train")


class Settings(dict):
    pass


class History(list):
    pass


class Members(set):
    pass


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """A tensor with no storage of its own, as quantized and distributed tensors are."""

    def __new__(cls, *held):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, held[0].shape)
        wrapper.held = held
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return NotImplemented


@dataclasses.dataclass
class Holder:
    held: object


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


def save(value, path, zipped=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def repack(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            if (changed := change(name, data)) is not None:
                archive.writestr(name, changed)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.pt"


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_are_found_whatever_holds_them(path, zipped, protocol):
    holders = {
        "dict.w": lambda t: Settings(rate=0.1, w=t),
        "default.w": lambda t: collections.defaultdict(list, w=t),
        "list.1": lambda t: History([Mode.train, t]),
        "deque.0": lambda t: collections.deque([t]),
        "set.0": lambda t: Members([t]),
        "pair": lambda t: Pair(1, t),
        "dataclass.held": Holder,
        "slots.1.held": Slotted,
        "arguments.w": lambda t: argparse.Namespace(w=t, out=Path("runs"), dtype=torch.half),
        "partial.1.0": lambda t: functools.partial(print, t),
        "parameter": torch.nn.Parameter,
        "subclass": lambda t: t.as_subclass(Subclass),
        "tensor": lambda t: {t: "a tensor that is a key has no name"},
    }
    expected = {name: W + number for number, name in enumerate(holders)}
    state = {name.split(".")[0]: hold(expected[name]) for name, hold in holders.items()}
    state["cycle"] = state
    save(state, path, zipped, pickle_protocol=protocol)
    assert described(state_of(path)) == described(expected)


def tied_model():
    model = torch.nn.Sequential(
        torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50)
    )
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "write",
    [
        lambda model, path: save(model.state_dict(), path),
        save,
        lambda model, path: save(model, path, zipped=False),
        lambda model, path: torch.jit.save(torch.jit.script(model), path),
    ],
    ids=["state_dict", "module", "legacy module", "TorchScript"],
)
def test_a_model_gives_its_state_dict_with_tied_weights_once(path, write):
    model = tied_model()
    write(model, path)
    expected = model.state_dict()
    del expected["2.weight"]
    assert described(state_of(path)) == described(expected)


def test_frozen_torchscript_keeps_its_weights_as_constants(path):
    torch.jit.save(torch.jit.freeze(torch.jit.script(torch.nn.Linear(8, 8).eval())), path)
    assert checkpoint_spec(path).size_bytes == (8 * 8 + 8) * 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: [W, W.t(), W[1], W.flatten()],
        lambda: [W[1], W],
        lambda: W[2:3],
        lambda: W[:0],
        lambda: [W[:4], W[2:]],
        lambda: [W[:, :2], W[:, 2:]],
        lambda: torch.ones(3).expand(1000, 3),
        lambda: [W.untyped_storage(), torch.ones(2)],
        lambda: [W.to_sparse(), W.to_sparse_csr(), W.to_sparse_bsc((2, 2))],
        lambda: torch.nested.nested_tensor([W, W[:2]]),
        lambda: torch.quantize_per_tensor(W, 0.5, 0, torch.qint8),
        lambda: torch.quantize_per_tensor(W, 0.5, 0, torch.quint4x2),
        lambda: torch.quantize_per_channel(W, torch.ones(6), torch.zeros(6), 0, torch.quint8),
        lambda: torch.ao.nn.quantized.Linear(8, 8),
        lambda: Wrapper(W, W + 1),
        lambda: [W, torch.empty(1000, device="meta")],
    ],
)
def test_the_bank_weighs_what_the_save_wrote(path, make):
    save(make(), path)
    assert sum(t.nbytes for t in state_of(path).values()) == storage_bytes(path)


def test_views_that_divide_one_buffer_keep_their_names_and_shapes(path):
    state = {"last": W[4:].t(), "first": W[:4]}
    assert described(state_of(save(state, path))) == described(state)


def test_a_lazy_conjugate_or_negation_has_its_values(path):
    state = {"conj": torch.complex(W, W).conj(), "neg": torch._neg_view(W)}
    assert described(state_of(save(state, path))) == described(state)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_of_numbers_count(path, protocol):
    numbers = np.arange(200, 212).reshape(3, 4)
    arrays = {
        "rows": numbers.astype("f4"),
        "columns": np.asfortranarray(numbers.astype("u4")),
        "big_endian": numbers.astype(">c8"),
        "empty": np.zeros((0, 2)),
    }
    others = {"text": np.array(["a"]), "scalar": np.float32(1), "objects": np.array([{}])}
    save(arrays | others, path, pickle_protocol=protocol)
    native = {name: a.astype(a.dtype.newbyteorder("=")) for name, a in arrays.items()}
    assert described(state_of(path)) == described({n: torch.tensor(a) for n, a in native.items()})


def test_storages_that_were_on_a_gpu_need_none(path):
    cpu, cuda = b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:7"
    repack(save({"w": W}, path), lambda name, data: data.replace(cpu, cuda))
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path)
    assert torch.equal(state_of(path)["w"], W)


def test_a_compressed_archive_from_a_big_endian_machine_is_read(path):
    swapped = {"job/byteorder": b"big", "job/data/0": W.numpy().byteswap().tobytes()}
    repack(save({"w": W}, path), lambda name, data: swapped.get(name, data), zipfile.ZIP_DEFLATED)
    assert torch.equal(state_of(path)["w"], torch.load(path)["w"])
    assert torch.equal(state_of(path)["w"], W)


def test_what_the_bank_leaves_out_of_a_file_is_said(path):
    assert notes_of(save({"w": W}, path)) == ""
    assert "meta device" in notes_of(save([W, W.to("meta")], path))
    assert "only their 96 B" in notes_of(save([W, "x" * 2 * MIB], path))
    with pytest.raises(BadInputError, match="meta device"):
        checkpoint_spec(save(W.to("meta"), path))


@pytest.mark.parametrize("zipped", [True, False])
def test_no_module_that_the_pickle_names_is_imported(tmp_path, path, monkeypatch, zipped):
    witness, name = tmp_path / "imported", f"witness_{zipped}"
    (tmp_path / f"{name}.py").write_text(f"open({str(witness)!r}, 'w').close()\nclass Own: pass")
    monkeypatch.syspath_prepend(tmp_path)
    save({"w": W, "own": importlib.import_module(name).Own()}, path, zipped)
    del sys.modules[name]
    witness.unlink()
    assert list(state_of(path)) == ["w"]
    assert not witness.exists()
    torch.load(path, weights_only=False)
    assert witness.exists()
    del sys.modules[name]


def peak_growth_bytes(action):
    def status_bytes(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    def measure():
        before = status_bytes("VmHWM")
        action()
        return status_bytes("VmHWM") - before

    return call_forked(measure, 60)


@pytest.mark.parametrize("write", [save, functools.partial(save, zipped=False), save_file])
def test_describing_a_file_does_not_load_its_data(path, write):
    write({"w": torch.from_numpy(np.ones(96 * MIB, np.uint8))}, path)
    assert peak_growth_bytes(lambda: checkpoint_spec(path)) < 48 * MIB
    assert peak_growth_bytes(lambda: state_of(path)) > 96 * MIB


@pytest.mark.parametrize("write", [save, functools.partial(save, zipped=False), save_file])
def test_a_file_that_is_cut_anywhere_is_refused(path, write):
    write({"w": W}, path)
    size = path.stat().st_size
    for length in range(size - 1, 16, -7):
        os.truncate(path, length)
        with pytest.raises(BadInputError, match=r"job\.pt: it is cut short"):
            checkpoint_spec(path)


@pytest.mark.parametrize("write", [save, functools.partial(save, zipped=False), save_file])
def test_a_damaged_byte_gives_a_bank_that_can_be_built_or_a_plain_error(path, write):
    write({"w": W} if write is save_file else {"w": W, "array": np.ones(3)}, path)
    whole, refused = path.read_bytes(), 0
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(whole[:600]):
            os.pwrite(file.fileno(), bytes([byte ^ 1]), place)
            try:
                spec = checkpoint_spec(path)
            except BadInputError:
                refused += 1
            else:
                assert sum(t.nbytes for t in Bank(spec).state.values()) <= len(whole)
            os.pwrite(file.fileno(), bytes([byte]), place)
    assert 0 < refused < place


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda p: p.write_bytes(pickle.dumps({"a": 1})), "neither torch.save nor safetensors"),
        (lambda p: zipfile.ZipFile(p, "w").writestr("a/b", ""), "zip archive"),
        (lambda p: p.write_bytes(gzip.compress(b"weights")), "must be unpacked"),
        (lambda p: p.write_bytes(b"GGUF".ljust(2 * MIB)), "neither.*--size 2MiB"),
        (lambda p: p.symlink_to("gone"), "broken link"),
        (os.mkfifo, "not a regular file"),
        (lambda p: repack(save({"w": W}, p), lambda n, d: None if "/data/" in n else d), "of w"),
    ],
)
def test_the_error_names_the_cause(path, make, words):
    make(path)
    with pytest.raises(BadInputError, match=words):
        checkpoint_spec(path)


@pytest.mark.parametrize("later", [{"other": W}, {"w": W[:2].clone()}, {"w": W.half()}])
def test_a_checkpoint_that_changes_during_the_run_is_noticed(path, later):
    spec = checkpoint_spec(save({"w": W}, path))
    save(later, path)
    with pytest.raises(BadInputError, match="changed during the run"):
        Bank(spec)
