import pytest
import safetensors.torch
import torch

import durabench

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="It takes a GPU.")


@pytest.fixture
def state():
    large = torch.randn(3 << 20, device="cuda")
    return {"large": large, "view": large[5::7], "host": torch.randn(9), "empty": large[:0].clone()}


def assert_same(loaded, state):
    for name, tensor in state.items():
        assert loaded[name].device == tensor.device
        assert torch.equal(loaded[name], tensor)


def test_tensors_return_to_their_device_or_go_where_they_are_sent(tmp_path, state):
    durabench.save(state, tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt"), state)
    assert_same(durabench.load(tmp_path / "a.pt"), state)
    assert_same(durabench.load(tmp_path / "a.pt", "cpu"), {n: t.cpu() for n, t in state.items()})


def test_a_safetensors_file_takes_parts_and_strided_views(tmp_path, state):
    tensors = {"part": state["large"][3:], "strided": state["large"].clone()[::2]}
    durabench.save_safetensors(tensors, tmp_path / "a")
    assert_same(safetensors.torch.load_file(tmp_path / "a", device="cuda"), tensors)


def test_loads_into_tensors_on_the_gpu(tmp_path, state):
    durabench.save(state, tmp_path / "a.pt")
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    durabench.load(tmp_path / "a.pt", into=into)
    assert_same(into, state)


def test_a_snapshot_is_pinned_and_falls_between_the_kernels_around_it(tmp_path, state):
    with durabench.BackgroundSaver() as saver:
        for step in range(3):
            state["large"].fill_(step)
            future = saver.save(state, tmp_path / "a.pt")
            state["large"].fill_(-1)
            future.result(60)
            assert (durabench.load(tmp_path / "a.pt")["large"] == step).all()
        assert saver._spare_buffers[0]._buffer.tensor(0, 1).is_pinned()


def test_a_snapshot_that_cannot_be_pinned_is_saved_all_the_same(tmp_path, state):
    with durabench.BackgroundSaver() as saver:
        saver.save({"host": torch.ones(4 << 20)}, tmp_path / "a.pt")
        saver.wait()
        # CUDA refuses to pin memory that is pinned already.
        buffer, runtime = saver._spare_buffers[0]._buffer, torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(buffer.address, buffer.size_bytes, 0))
        with pytest.warns(UserWarning, match="would not pin"):
            saver.save(state, tmp_path / "a.pt").result(60)
        runtime.cudaHostUnregister(buffer.address)
    assert_same(durabench.load(tmp_path / "a.pt"), state)
