"""Large numpy arrays take a fast route, and must come back exactly as from torch's slow one."""

import copyreg
import io
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from torch.serialization import safe_globals

import durabench
from durabench import DamagedCheckpointError
from durabench.checkpoint.format.array_pickles import LARGE_ARRAY_BYTES
from tests.checkpoint.damage import flip

INDEX = "archive/.array_index"
PADDED = np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", ">i2")], align=True)
DTYPES = [*"?bBhHiIlLefdgFDG", ">f4", ">U3", "S5", "V7", "M8[ns]", ">m8[D]", PADDED]
DTYPES += [np.dtype("f4", metadata={"unit": "m"})]
ALLOWED = [np.empty(0).__reduce__()[0], np.ndarray, np.dtype, type(np.dtype("u1"))]


def random_array(dtype="u1", size_bytes=4 * LARGE_ARRAY_BYTES):
    dtype = np.dtype(dtype)
    rows = size_bytes // dtype.itemsize // 12 + 1
    raw = bytearray(np.random.default_rng(0).bytes(rows * 12 * dtype.itemsize))
    return np.frombuffer(raw, dtype).reshape(rows, 3, 4)


class Plain(np.ndarray):
    def __array_finalize__(self, parent):
        self.note = getattr(parent, "note", "default")


class WithUnit(np.ndarray):
    def __reduce__(self):
        rebuild, arguments, state = super().__reduce__()
        return rebuild, arguments, (state, self.unit)

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.unit = state[1]


class Registered(np.ndarray):
    pass


copyreg.pickle(Registered, lambda array: (str, ("by copyreg",)))


class Doubling:
    """Changes its array in place while it is being unpickled."""

    def __init__(self):
        self.array = np.ones(LARGE_ARRAY_BYTES)

    def __setstate__(self, state):
        self.array = state["array"]
        self.array *= 2


def facts(value):
    if not isinstance(value, np.ndarray):
        return value
    plain = np.ndarray.view(value, np.ndarray)
    if plain.dtype.hasobject:
        elements = [facts(each) for each in plain.flat]
    elif plain.dtype.names:
        # numpy fills the padding between fields with stray memory.
        elements = [plain[name].tobytes() for name in plain.dtype.names]
    else:
        elements = plain.tobytes()
    dtype = (plain.dtype, plain.dtype.str, plain.dtype.type, plain.dtype.metadata)
    extras = {name: facts(getattr(value, name, None)) for name in ("note", "unit", "mask")}
    return type(value), dtype, value.shape, value.strides, str(value.flags), extras, elements


def assert_as_from_torch(arrays, folder, fast_count=None):
    ours, background, theirs = folder / "ours.pt", folder / "background.pt", io.BytesIO()
    state = [torch.arange(3), *arrays, torch.ones(2)]
    durabench.save(state, ours)
    with durabench.BackgroundSaver() as saver:
        saver.save(state, background)
    torch.save(state, theirs)
    theirs.seek(0)
    expected = list(map(facts, torch.load(theirs, weights_only=False)[1:-1]))
    for load, device in ((durabench.load, "cpu"), (torch.load, "cpu"), (torch.load, "meta")):
        loaded = load(ours, device, weights_only=False)
        assert [n for n, each in enumerate(loaded[1:-1]) if facts(each) != expected[n]] == []
        assert device == "meta" or (loaded[0].tolist(), loaded[-1].tolist()) == ([0, 1, 2], [1, 1])
    assert ours.read_bytes() == background.read_bytes()
    with zipfile.ZipFile(ours) as file:
        assert file.testzip() is None
        indexed = len(file.read(INDEX)) // 16 - 1 if INDEX in file.namelist() else 0
    assert indexed == (len(arrays) if fast_count is None else fast_count)


def test_the_comparison_sees_a_bit_an_order_and_a_class():
    array = random_array()
    changed = array.copy()
    changed[5, 0, 0] ^= 1
    assert facts(array.copy()) == facts(array.copy())
    for other in (changed, array.copy("F"), array.view(Plain).copy()):
        assert facts(other) != facts(array.copy())


def test_every_dtype_with_and_without_gaps(tmp_path):
    arrays = [random_array(dtype) for dtype in DTYPES]
    assert_as_from_torch([*arrays, *(array[::-2] for array in arrays)], tmp_path)


def test_every_order(tmp_path):
    array = random_array("f4")
    frozen = array.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(array.tobytes(), "f4", offset=1, count=array.size - 1)
    views = [array.T, array.copy("F")[1:], array.swapaxes(0, 1), array.reshape(-1, 1), frozen]
    no_dimensions = np.array(b"x" * LARGE_ARRAY_BYTES)
    repeated = np.broadcast_to(array[0], (999, 3, 4))
    assert_as_from_torch([*views, unaligned, no_dimensions, repeated], tmp_path)


def test_arrays_across_many_chunks(tmp_path):
    large = random_array("f8", 9 << 20)
    assert_as_from_torch([random_array(), large, large.reshape(-1)[::4]], tmp_path)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subclasses(tmp_path):
    array = random_array("i2")
    plain, with_unit = array.view(Plain), array.T.view(WithUnit)
    plain.note, with_unit.unit = "lost, as with torch", "m"
    mapped = np.memmap(tmp_path / "mapped", "i2", "w+", shape=array.shape)
    mapped[:] = array
    records = random_array(PADDED).view(np.recarray)
    arrays = [plain, with_unit, mapped, records, np.matrix(array[:, 0])]
    # A masked array has its mask too.
    assert_as_from_torch([*arrays, np.ma.masked_less(array, 0)], tmp_path, len(arrays) + 2)


def test_what_is_left_to_numpy(tmp_path):
    objects = np.array([None, "text"] * LARGE_ARRAY_BYTES, object)
    arrays = [objects, np.empty((0, 9)), np.arange(624), random_array().view(Registered)]
    if hasattr(np.dtypes, "StringDType"):
        arrays.append(np.array(["text"] * LARGE_ARRAY_BYTES, np.dtypes.StringDType()))
    assert_as_from_torch([*arrays, b"\xff" * 2 * LARGE_ARRAY_BYTES], tmp_path, 0)


def test_one_array_stays_one_and_equal_ones_stay_apart(tmp_path):
    array = random_array()
    durabench.save([array, array, array[:]], tmp_path / "a.pt")
    first, again, view = durabench.load(tmp_path / "a.pt", weights_only=False)
    assert first is again
    assert not np.shares_memory(first, view)


def test_a_background_save_keeps_the_values_at_its_call(tmp_path):
    with durabench.BackgroundSaver() as saver:
        for size_bytes in (LARGE_ARRAY_BYTES * 2, 3 << 20):
            array = random_array(size_bytes=size_bytes)
            state = [array, array[::2]]
            expected = [each.copy() for each in state]
            future = saver.save(state, tmp_path / "a.pt")
            array[:] = 0
            future.result()
            loaded = durabench.load(tmp_path / "a.pt", weights_only=False)
            assert all(map(np.array_equal, loaded, expected))


def test_neither_a_save_nor_a_load_copies_the_array_and_torchs_do(tmp_path):
    array, path = random_array(size_bytes=4 << 20), tmp_path / "a.pt"

    def copies(action):
        tracemalloc.start()
        try:
            action()
            return round(tracemalloc.get_traced_memory()[1] / array.nbytes)
        finally:
            tracemalloc.stop()

    assert copies(lambda: durabench.save(array, path)) == 0
    assert copies(lambda: durabench.load(path, weights_only=False)) == 1
    assert copies(lambda: torch.save(array, path)) > 1


def test_weights_only_needs_the_same_classes_as_with_torch(tmp_path):
    array, path = random_array(), tmp_path / "a.pt"
    durabench.save(array, path)
    with pytest.raises(pickle.UnpicklingError, match="_reconstruct"):
        durabench.load(path)
    with safe_globals(ALLOWED):
        assert np.array_equal(durabench.load(path), array)
        # Torch's own restricted unpickler reads no raw bytes, so it needs the way out.
        with pytest.raises(pickle.UnpicklingError):
            torch.load(path)
    durabench.save(array, path, pickle_protocol=2)
    with safe_globals(ALLOWED):
        assert np.array_equal(torch.load(path), array)


def test_a_program_that_allows_arrays_still_loads_its_files_with_torch(tmp_path):
    array = random_array()
    with safe_globals(ALLOWED), durabench.BackgroundSaver() as saver:
        durabench.save(array, tmp_path / "a.pt")
        saver.save(array, tmp_path / "b.pt").result()
        for name in ("a.pt", "b.pt"):
            assert np.array_equal(torch.load(tmp_path / name, weights_only=True), array)


def test_into_does_not_unpickle_the_same_memory_twice(tmp_path):
    durabench.save([torch.ones(2), Doubling()], tmp_path / "a.pt")
    loaded = durabench.load(tmp_path / "a.pt", into=[torch.zeros(2)], weights_only=False)
    assert set(loaded[1].array) == {2}


@pytest.mark.parametrize("place", ["elements", "index"])
def test_damage_is_found(tmp_path, place):
    array, path = random_array(), tmp_path / "a.pt"
    durabench.save(array, path)
    with zipfile.ZipFile(path) as file:
        target = file.read(INDEX) if place == "index" else array.tobytes()
    flip(path, path.read_bytes().index(target) + 17)
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        durabench.load(path, weights_only=False)


def repacked(state, path, name, edit):
    durabench.save(state, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for each in old.namelist():
            new.writestr(each, edit(old.read(each)) if each == name else old.read(each))
    return durabench.load(path, weights_only=False)


@pytest.mark.parametrize("name", [b"old", b"longer"])
def test_a_tool_may_repack_the_file_and_rewrite_its_pickle(tmp_path, name):
    def rename(pickled):
        return pickled.replace(b"\3\0\0\0old", struct.pack("<I", len(name)) + name)

    loaded = repacked({"old": random_array()}, tmp_path / "a.pt", "archive/data.pkl", rename)
    assert np.array_equal(loaded[name.decode()], random_array())


@pytest.mark.parametrize("span", [(0, 9), (20, 9), (20, 0), (20, 2**63)])
def test_a_false_index_is_damage(tmp_path, span):
    def falsify(index):
        return index[:16] + struct.pack("<2Q", *span)

    with pytest.raises(DamagedCheckpointError, match="array_index"):
        repacked(random_array(), tmp_path / "a.pt", INDEX, falsify)
