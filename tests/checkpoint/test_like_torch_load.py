"""``durabench.load`` reads what ``torch.load`` reads, and refuses what it refuses."""

import itertools
import os
import pickle
from argparse import Namespace

import pytest
import safetensors.torch
import torch
from torch.serialization import LoadEndianness, safe_globals, set_default_load_endianness

import durabench
from durabench import DamagedCheckpointError, blobs
from tests.checkpoint.damage import flip
from tests.checkpoint.file_kinds import DAMAGED, FOREIGN, READABLE, WEIGHTS
from tests.checkpoint.states import described

pytestmark = pytest.mark.filterwarnings("ignore")

FORCE_ON, FORCE_OFF = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
ENVIRONMENTS = [{}, {FORCE_ON: "1"}, {FORCE_OFF: "1"}, {FORCE_ON: "1", FORCE_OFF: "1"}]
ASKED = [{}, {"weights_only": None}, {"weights_only": True}, {"weights_only": False}]
LOCATIONS = [None, "cpu", torch.device("cpu"), {"cuda:99": "cpu"}, lambda storage, _: storage]
#: The environment, the arguments, the classes that the user allows, and the ``map_location``.
SETTINGS = [
    *itertools.product(ENVIRONMENTS, ASKED, [[], [Namespace]], ["cpu"]),
    *itertools.product([{}], [{}, {"weights_only": False}], [[]], LOCATIONS),
]
REFUSED = "refused"


@pytest.fixture(autouse=True)
def set_environment(monkeypatch):
    def set_to(variables):
        for name in (FORCE_ON, FORCE_OFF):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    set_to({})
    return set_to


def written(directory, name, write=None):
    (write or READABLE[name])(directory / name)
    return directory / name


def summary(loaded):
    if isinstance(loaded, torch.jit.ScriptModule):
        return loaded.code, summary(loaded.state_dict())
    if isinstance(loaded, dict) and any(getattr(each, "is_meta", 0) for each in loaded.values()):
        return repr(loaded)
    return described(loaded)


def torchs(path, *arguments, **options):
    try:
        return summary(torch.load(path, *arguments, **options))
    except Exception:
        return REFUSED


def ours(path, *arguments, **options):
    try:
        loaded = durabench.load(path, *arguments, **options)
    except DamagedCheckpointError:
        raise
    except Exception as error:
        message = f"{error} {getattr(error, '__notes__', '')}"
        assert str(path) in message or "both were set" in message
        return REFUSED
    return summary(loaded)


@pytest.mark.parametrize("name", READABLE)
def test_every_setting_gives_torchs_result(tmp_path, set_environment, name):
    path, results = written(tmp_path, name), []
    if path.suffix == ".safetensors" and torchs(path) == REFUSED:
        pytest.skip("This torch does not read safetensors files.")
    for case in SETTINGS:
        variables, asked, allowed, location = case
        set_environment(variables)
        with safe_globals(allowed):
            results.append(torchs(path, location, **asked))
            assert ours(path, location, **asked) == results[-1], case
    assert results.count(REFUSED) < len(results)


@pytest.mark.parametrize("name", ["zip.pt", "old.pt", "from-a-gpu.pt", "script.pt"])
@pytest.mark.parametrize("location", ["meta", {"cpu": "meta"}, "no such device"], ids=str)
def test_other_devices(tmp_path, name, location):
    path = written(tmp_path, name)
    assert ours(path, location, weights_only=False) == torchs(path, location, weights_only=False)


@pytest.mark.parametrize("value", ["y", "Yes", "TRUE", "on", "0", "2", " 1", ""])
@pytest.mark.parametrize(("variable", "asked"), [(FORCE_ON, False), (FORCE_OFF, None)])
def test_the_variables_are_spelt_as_for_torch(tmp_path, set_environment, variable, asked, value):
    path = written(tmp_path, "object.pt")
    set_environment({variable: value})
    assert ours(path, weights_only=asked) == torchs(path, weights_only=asked)


@pytest.mark.parametrize("assumed", LoadEndianness)
@pytest.mark.parametrize("name", ["no-byte-order.pt", "zip.pt"])
def test_the_default_byte_order_is_torchs(tmp_path, name, assumed):
    path = written(tmp_path, name)
    set_default_load_endianness(assumed)
    try:
        assert ours(path) == torchs(path) != REFUSED
    finally:
        set_default_load_endianness(None)


@pytest.mark.parametrize("name", FOREIGN)
@pytest.mark.parametrize("weights_only", [True, False])
def test_a_healthy_file_of_another_kind_is_named_for_what_it_is(tmp_path, name, weights_only):
    write, advice = FOREIGN[name]
    path = written(tmp_path, name, write)
    assert torchs(path, weights_only=weights_only) == REFUSED
    with pytest.raises(ValueError, match=f"(?s){name}.*{advice}"):
        durabench.load(path, weights_only=weights_only)


@pytest.mark.parametrize("name", DAMAGED)
@pytest.mark.parametrize("weights_only", [True, False])
def test_a_damaged_file_of_any_kind_is_called_damaged(tmp_path, name, weights_only):
    path = written(tmp_path, name, DAMAGED[name])
    assert torchs(path, weights_only=weights_only) == REFUSED
    with pytest.raises(DamagedCheckpointError, match=name):
        durabench.load(path, weights_only=weights_only)


def test_a_torchscript_program_is_checked_before_it_runs(tmp_path):
    path = written(tmp_path, "script.pt")
    weight = torch.jit.load(path).weight.detach().numpy().tobytes()
    flip(path, path.read_bytes().index(weight))
    with pytest.raises(DamagedCheckpointError):
        durabench.load(path, weights_only=False)


@pytest.mark.parametrize("name", ["object.pt", "old-object.pt", "script.pt", "first.tar"])
def test_a_refusal_names_the_file_and_the_way_out(tmp_path, set_environment, name):
    path, refusals = written(tmp_path, name), (pickle.UnpicklingError, ValueError)
    with pytest.raises(refusals, match=f"{name}.* file, load it with weights_only=False"):
        durabench.load(path)
    set_environment({FORCE_ON: "1"})
    with pytest.raises(refusals, match=f"{name}.*unset {FORCE_ON}"):
        durabench.load(path, weights_only=False)


def test_the_savers_obey_the_variables_too(tmp_path, set_environment):
    with durabench.Saver(tmp_path) as saver:
        saver.save(Namespace(rate=0.1), 1)
    set_environment({FORCE_ON: "1"})
    with pytest.raises(pickle.UnpicklingError):
        saver.restore(weights_only=False)
    set_environment({FORCE_OFF: "1"})
    with pytest.warns(UserWarning, match=FORCE_OFF):
        assert saver.restore() == Namespace(rate=0.1)
    # Blobs never need code, so nothing lets them run any.
    with pytest.raises(pickle.UnpicklingError):
        blobs.load(tmp_path / "iteration_1.pth", db_type="torch")


def test_safetensors_load_on_any_torch_with_a_warning(tmp_path):
    path = written(tmp_path, "model.safetensors")
    into = {"weight": torch.zeros(2, 3)}
    with pytest.warns(UserWarning, match="without checksums"):
        assert described(durabench.load(path)) == described(safetensors.torch.load_file(path))
    durabench.load(os.fsencode(path), into=into)
    assert torch.equal(into["weight"], WEIGHTS["weight"])


def test_our_own_file_loads_under_any_name(tmp_path):
    durabench.save(WEIGHTS, tmp_path / "model.safetensors")
    assert described(durabench.load(tmp_path / "model.safetensors")) == described(WEIGHTS)
