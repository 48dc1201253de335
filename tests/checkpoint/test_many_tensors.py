"""The paths that make a state of many small tensors fast, each held to a plain way of doing the same."""

import gc
import io
import os
import pickletools
import zipfile

import pytest
import torch
from hypothesis import given, settings
from torch.utils._python_dispatch import TorchDispatchMode

import durabench
from durabench.checkpoint.format.pickling import capture
from durabench.checkpoint.io.memory import CHUNK_BYTES
from tests.checkpoint.states import described, noise, states

#: Each way of copying a block has a size here, and so has each boundary between two ways.
SIZES_BYTES = [0, 5, (32 << 10) - 8, 32 << 10, 65_536, 65_537, (256 << 10) - 8, 256 << 10]


def many(seed=0):
    """A state that is large enough for its snapshot to be shared between threads."""
    return [noise(size, seed + n) for n, size in enumerate([*SIZES_BYTES * 30, 5 << 20])]


def file_bytes(state):
    file = io.BytesIO()
    durabench.save(state, file)
    return file.getvalue()


@settings(max_examples=30, deadline=None)
@given(states())
def test_a_pickle_has_the_length_that_was_measured_before_it_was_made(state):
    state["again"] = state["views"]
    state["repeats"] = list(state["views"])
    code = capture(state)[0].pickle()
    measured_bytes = code.measure(0)
    code.advance(2)
    assert measured_bytes == sum(map(len, code.finish()))


@pytest.mark.parametrize("count", [0, 9, 10, 11, 101, 1001])
def test_no_two_things_share_a_slot_of_the_memo(count):
    state = {f"tensor.{n}": torch.full((n % 3,), n) for n in range(count)}
    state["again"] = list(state.values())
    with zipfile.ZipFile(io.BytesIO(data := file_bytes(state))) as file:
        instructions = list(pickletools.genops(file.read("archive/data.pkl")))
    slots = [slot for opcode, slot, _ in instructions if opcode.name.endswith("PUT")]
    assert sorted(slots) == list(range(len(slots)))
    assert described(torch.load(io.BytesIO(data))) == described(state)


def test_a_chunk_may_end_anywhere_in_a_record(tmp_path):
    first = noise(CHUNK_BYTES)
    with durabench.BackgroundSaver() as saver:
        for short_bytes in (64, 65, 72, 80, 81, 100, 128, 150, 192, 230, 256):
            state = [first[:-short_bytes].clone(), noise(48), noise(3)]
            saver.save(state, tmp_path / "a.pt").result(60)
            assert (data := file_bytes(state)) == (tmp_path / "a.pt").read_bytes()
            assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None


def test_a_snapshot_follows_tensors_that_change_move_or_swap(tmp_path):
    state, path, earlier = many(), tmp_path / "a.pt", set()

    def check():
        future, expected = saver.save(state, path), file_bytes(state)
        future.result(60)
        assert hash(path.read_bytes()) == hash(expected) not in earlier
        earlier.add(hash(expected))

    with durabench.BackgroundSaver() as saver:
        with torch.inference_mode():
            check()
        for tensor in state:
            tensor.bitwise_not_()
        check()
        state[4], state[12] = state[12], state[4]
        check()
        # The old tensors stay alive, so a copy from their addresses would give their values.
        old, state = state, many(seed=1000)
        check()
        state[3], state[4] = state[4], state[3]
        check()
    assert described(torch.load(path)) == described(state) != described(old)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It takes Linux.")
def test_a_mode_of_the_callers_cannot_skip_a_snapshots_copies(tmp_path):
    class SkippingCopies(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            return None if "_foreach_copy_" in str(operation) else operation(*args, **kwargs or {})

    state, control, cores = many(), [torch.zeros(1), torch.ones(1)], os.sched_getaffinity(0)
    # With one core, the caller's own thread makes every copy.
    os.sched_setaffinity(0, [min(cores)])
    try:
        with durabench.BackgroundSaver() as saver, SkippingCopies():
            torch._foreach_copy_(control[:1], control[1:])
            saver.save(state, tmp_path / "a.pt")
    finally:
        os.sched_setaffinity(0, cores)
    assert not control[0]
    assert described(torch.load(tmp_path / "a.pt")) == described(state)


def test_a_saver_leaves_no_view_of_freed_memory_where_a_debugger_would_find_it(tmp_path):
    def tensors_at(addresses):
        found = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        return [
            each
            for each in found
            if each.dtype is torch.int64 and each.numel() == 8192 and each.data_ptr() in addresses
        ]

    state = many()
    addresses = {tensor.data_ptr() for tensor in state}
    with durabench.BackgroundSaver() as saver:
        saver.save(state, tmp_path / "a.pt").result(60)
        assert not tensors_at(addresses)
        control = state[4].view(torch.int64)
        assert list(map(id, tensors_at(addresses))) == [id(control)]


def test_a_storage_that_is_resized_during_a_save_is_refused():
    state = [noise(CHUNK_BYTES), noise(100), noise(100)]

    class Resizing(io.BytesIO):
        def write(self, data):
            state[2].untyped_storage().resize_(0)
            return super().write(data)

    with pytest.raises(RuntimeError, match="resized"):
        durabench.save(state, Resizing())
