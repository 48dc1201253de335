"""The quick way to unpickle takes only what torch's restricted unpickler takes, with the same result."""

import io
import pickle
import pickletools
import random
import zipfile
from collections import OrderedDict

import pytest
import torch

import durabench
from durabench.checkpoint.format import plain_pickles, unpickling
from durabench.checkpoint.format.pickle_record import LoadedPickle
from tests.checkpoint.states import DTYPES, described, noise, random_tensor

OPTIONS = unpickling.LoadOptions(None, weights_only=True)
SAVERS = pytest.mark.parametrize("save", [durabench.save, torch.save], ids=["ours", "torch"])
#: The pickle of a tensor of four floats, without its first and last instructions.
TENSOR = (
    b"ctorch._utils\n_rebuild_tensor_v2\n((X\x07\0\0\0storagectorch\nFloatStorage\nX\x01\0\0\x000"
    b"X\x03\0\0\0cpuK\x04tQK\0K\x04\x85K\x01\x85\x89ccollections\nOrderedDict\n)RtR"
)
ORDERED = b"ccollections\nOrderedDict\n"
STATE = b"}X\x09\0\0\0_metadataNs"


def examine(code):
    return plain_pickles.examine(code, OPTIONS, lambda: None)


def saved(save, state):
    file = io.BytesIO()
    save(state, file)
    with zipfile.ZipFile(file) as archive:
        code = archive.read("archive/data.pkl")
    file.seek(0)
    return file, code


def zeros(name, size_bytes, *_):
    if size_bytes > 1 << 16:
        raise MemoryError
    return torch.zeros(size_bytes, dtype=torch.uint8).untyped_storage()


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.eye(2)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "adam": optimizer.state_dict(), "p": [*model.parameters()]}


@SAVERS
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_usual_checkpoints_are_plain_and_load_as_in_torch(save):
    base = torch.arange(12.0)
    state = {
        **training_state(),
        "dtypes": [(dtype, random_tensor(dtype, (2, 3))) for dtype in DTYPES],
        "views": [
            base,
            base,
            base[2:].view(5, 2).t(),
            torch.empty(0, 3),
            base.clone().requires_grad_(),
        ],
        "values": [2**80, -1, 70_000, 0.5, None, True, "é" * 300, (), [], {}],
        # Python's pickler ends a dict of this size with an empty batch.
        "a thousand": dict.fromkeys(range(1000)),
    }
    file, code = saved(save, state)
    assert examine(code)
    loaded = durabench.load(file)
    file.seek(0)
    assert described(loaded) == described(torch.load(file))
    assert loaded["model"]._metadata == state["model"]._metadata


@SAVERS
@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize(
    "value",
    [
        OrderedDict,
        noise(3).untyped_storage(),
        torch.ones(2, dtype=torch.cfloat).conj(),
        {noise(1): 1},
    ],
    ids=["a class", "a bare storage", "a conjugate", "a tensor as a key"],
)
def test_other_things_that_torch_allows_still_load(save, value):
    file, code = saved(save, [value, noise(4)])
    assert not examine(code)
    loaded = durabench.load(file)
    file.seek(0)
    assert list(map(type, loaded)) == list(map(type, torch.load(file)))


@pytest.mark.parametrize("body", [TENSOR, ORDERED + b")R" + STATE + b"b", b"]Na", b"Nr\1\0\0\0"])
def test_the_parts_of_the_odd_pickles_are_plain(body):
    assert examine(b"\x80\x02" + body + b".")


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"cos\ngetcwd\n)R", id="another module"),
        pytest.param(b"ctorch\nload\n", id="another function of torch"),
        pytest.param(b"C\x01a", id="an instruction of a later protocol"),
        pytest.param(b"X\x80\0\0\0" + bytes(128) + b"0N", id="an instruction after a long text"),
        pytest.param(b"Nr\0\0\0\x7f", id="a vast memo"),
        pytest.param(TENSOR + b"K\0K\1s", id="an item set in a tensor"),
        pytest.param(b"]NaK\0K\1s", id="an item set in a list"),
        pytest.param(b"N(u", id="no items set in None"),
        pytest.param(TENSOR + b"Na", id="an append to a tensor"),
        pytest.param(TENSOR + STATE + b"b", id="a state for a tensor"),
        pytest.param(ORDERED + STATE + b"b)R", id="a state for a class"),
        pytest.param(ORDERED + b")R}X\4\0\0\0keysNsb", id="another attribute"),
        pytest.param(ORDERED + b")R" + STATE.replace(b"N", ORDERED) + b"b", id="a hidden class"),
        pytest.param(TENSOR.replace(b"K\x04\x85", b"K\x05\x85"), id="a tensor past its storage"),
        pytest.param(TENSOR.replace(b"QK\0", b"QJ\xff\xff\xff\xff"), id="a negative offset"),
        pytest.param(TENSOR.replace(b"storage", b"modules"), id="another persistent ID"),
        pytest.param(TENSOR.replace(b"tQ", b"t"), id="a forged storage"),
    ],
)
def test_an_odd_pickle_is_left_to_torch(body):
    assert not examine(b"\x80\x02" + body + b".")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [1500, pytest.param(100_000, marks=pytest.mark.long)])
def test_whatever_passes_for_plain_is_what_torch_would_return(count):
    model = torch.nn.Linear(1, 1)
    _, code = saved(torch.save, {"a": model.state_dict(), "b": [model.bias, (1, 0.5, [None])]})
    starts = [at for _, _, at in pickletools.genops(code)]
    instructions = [code[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    spare = [*instructions, *(b"h%c" % slot for slot in range(40)), b"]", b"a", b"s", b"b", b"0"]
    chance, passed = random.Random(0), 0
    for _ in range(count):
        changed = list(instructions)
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(1, len(changed))
            changed[at : at + chance.randint(0, 2)] = chance.choices(spare, k=chance.randint(0, 2))
        if plain := examine(b"".join(changed)):
            passed += 1
            torchs = outcome(unpickling.unpickle, LoadedPickle(plain.code), zeros, OPTIONS)
            assert outcome(plain.unpickle, zeros) == torchs, plain.code
    assert count / 50 < passed < count / 2


def outcome(unpickle, *arguments):
    try:
        result = unpickle(*arguments)
    except pickle.UnpicklingError:
        return "refused"
    except (RuntimeError, MemoryError):
        return "failed"
    try:
        return described(result)
    except RecursionError:
        return "holds itself"


def test_code_in_a_pickle_sees_only_verified_bytes(tmp_path):
    class Copied:
        def __reduce__(self):
            return torch.clone, (tensor,)

    tensor = noise(9 << 20)
    durabench.save([Copied()], tmp_path / "a.pt")
    assert torch.equal(durabench.load(tmp_path / "a.pt", weights_only=False)[0], tensor)
