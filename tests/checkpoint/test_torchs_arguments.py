"""``save`` and ``load`` take the arguments of ``torch.save`` and ``torch.load``, in their meaning."""

import inspect
import io
import mmap
import pickle
import zipfile
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from torch.serialization import set_default_mmap_options

import durabench
from tests.checkpoint.damage import flip
from tests.checkpoint.file_kinds import WEIGHTS, repacked, replacing_in_pickle, save_old
from tests.checkpoint.states import described, noise
from tests.checkpoint.watching import watched

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STATE = {**WEIGHTS, "view": WEIGHTS["weight"].t(), "empty": torch.empty(0)}


@pytest.fixture
def path(tmp_path):
    durabench.save(STATE, tmp_path / "a.pt")
    return tmp_path / "a.pt"


@pytest.mark.parametrize("name", ["save", "load"])
def test_each_argument_of_the_installed_torch_has_its_name_and_place(name):
    def parameters(library):
        found = inspect.signature(getattr(library, name)).parameters.values()
        return [(each.name, each.kind) for each in found if each.name not in ("path", "into")]

    assert parameters(durabench) == parameters(torch)


def test_the_file_goes_by_either_name_but_not_by_both(path):
    durabench.save(obj=1, path=path)
    assert durabench.load(f=path) == 1
    durabench.save(obj=2, f=path)
    assert durabench.load(path=path) == 2
    for arguments in ({}, {"f": path, "path": path}):
        with pytest.raises(TypeError, match="either `f` or `path`"):
            durabench.save(3, **arguments)
        with pytest.raises(TypeError, match="either `f` or `path`"):
            durabench.load(**arguments)


def pickle_in(path):
    with zipfile.ZipFile(path) as file:
        return file.read(next(name for name in file.namelist() if name.endswith("data.pkl")))


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5, -1])
def test_every_protocol(path, protocol):
    theirs = path.with_name("theirs.pt")
    durabench.save(STATE, path, pickle, protocol)
    torch.save(STATE, theirs, pickle, protocol)
    assert pickle_in(path)[:2] == pickle_in(theirs)[:2]
    for load in (durabench.load, torch.load):
        assert described(load(path, weights_only=False)) == described(STATE)


def test_what_would_not_load_back_is_refused_with_any_arguments(path):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for arguments in ({"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}):
        with pytest.raises(RuntimeError, match="could not be loaded again"):
            durabench.save(freed, path, **arguments)
    with pytest.raises(ValueError, match="protocol 0"):
        durabench.save(WEIGHTS, path, pickle_protocol=0)
    with pytest.raises(ValueError, match="protocol must be"):
        durabench.save(WEIGHTS, path, pickle_protocol=99)
    with pytest.raises(TypeError, match="module like pickle"):
        durabench.save(WEIGHTS, path, 4)
    assert described(durabench.load(path)) == described(STATE)


class Pickler(pickle._Pickler):
    """Saves what pickle cannot, as dill does."""

    def reducer_override(self, obj):
        is_lambda = getattr(obj, "__name__", "") == "<lambda>"
        return (Namespace, (), {"was": "a lambda"}) if is_lambda else NotImplemented


class Unpickler(pickle._Unpickler):
    def find_class(self, module, name):
        return SimpleNamespace if name == "Namespace" else super().find_class(module, name)


MODULE = SimpleNamespace(__name__="mine", Pickler=Pickler, Unpickler=Unpickler)


def test_a_pickle_module_does_the_pickling(path):
    state = [STATE, lambda: 0]
    with pytest.raises((pickle.PicklingError, AttributeError)):
        durabench.save(state, path)
    durabench.save(state, path, pickle_module=MODULE)
    for load in (durabench.load, torch.load):
        tensors, function = load(path, "cpu", MODULE, weights_only=False)
        assert (described(tensors), function) == (described(STATE), SimpleNamespace(was="a lambda"))


def test_a_pickle_module_turns_weights_only_off_and_never_overrules_it(path, monkeypatch):
    durabench.save(Namespace(rate=1), path)
    assert durabench.load(path, pickle_module=pickle) == Namespace(rate=1)
    for load in (durabench.load, torch.load):
        with pytest.raises(RuntimeError, match="pickle_module"):
            load(path, pickle_module=pickle, weights_only=True)
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="pickle_module"):  # noqa: PT012
            patch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
            load(path, pickle_module=pickle)
    with pytest.raises(TypeError, match="weights_only by its name"):
        durabench.load(path, "cpu", False)


@pytest.mark.parametrize("weights_only", [True, False])
def test_other_keywords_go_to_the_unpickler(path, weights_only):
    # Python 2 pickled its strings as bytes with no encoding.
    python_2 = replacing_in_pickle(b"X\x04\0\0\0cafe", b"U\x04caf\xe9")
    repacked(python_2, state="cafe")(path)
    for load in (durabench.load, torch.load):
        assert load(path, weights_only=weights_only, encoding="latin1") == "café"
        with pytest.raises(UnicodeDecodeError):
            load(path, weights_only=weights_only)
    with pytest.raises(TypeError, match="passed map_locaton"):
        durabench.load(path, weights_only=weights_only, map_locaton="cpu")


def test_the_old_format_is_torchs_and_is_made_durable(path):
    def save():
        durabench.save(STATE, path, _use_new_zipfile_serialization=False)

    actions = [call.action for call in watched(path.parent, save)[0]]
    assert [each for each in actions if each in ("flush", "rename")] == ["flush", "rename", "flush"]
    save_old(STATE, theirs := io.BytesIO())
    assert path.read_bytes() == theirs.getvalue()


def test_the_byte_order_can_be_left_out(path):
    assert b"byteorder" in path.read_bytes()
    durabench.save(STATE, path, _disable_byteorder_record=True)
    assert b"byteorder" not in path.read_bytes()
    assert described(torch.load(path)) == described(STATE)


def is_mapped(tensor, path):
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if str(path) in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in ranges)


@pytest.mark.parametrize("save", [durabench.save, torch.save])
def test_mmap_maps_the_file_privately_and_still_checks_it(path, save):
    state = {**STATE, "large": noise(5 << 20)}
    save(state, path)
    assert not is_mapped(durabench.load(path)["large"], path)
    into = {"count": torch.zeros(3, dtype=torch.int64)}
    loaded = durabench.load(path, mmap=True, into=into)
    assert described(loaded) == described(state)
    assert [is_mapped(loaded[name], path) for name in ("large", "weight", "count")] == [1, 1, 0]
    loaded["weight"].zero_()
    assert described(durabench.load(path)) == described(state)
    flip(path, 1 << 20)
    with pytest.raises(durabench.DamagedCheckpointError, match="tensor large"):
        durabench.load(path, mmap=True)


def test_torchs_settings_for_mmap_apply(path):
    with set_default_mmap_options(mmap.MAP_SHARED):
        durabench.load(path, mmap=True)["weight"].zero_()
    assert not torch.load(path)["weight"].any()
    config = pytest.importorskip("torch.utils.serialization.config")
    durabench.save(STATE, path)
    with config.patch({"load.mmap": True}):
        assert is_mapped(durabench.load(path)["weight"], path)
        assert not is_mapped(durabench.load(path, mmap=False)["weight"], path)


def test_what_cannot_be_mapped_is_refused(path):
    compressed = repacked(lambda records: None, compression=zipfile.ZIP_DEFLATED)
    for write in (compressed, lambda path: save_old(WEIGHTS, path)):
        write(path)
        with pytest.raises(RuntimeError, match="Leave out mmap"):
            durabench.load(path, mmap=True)
