"""The loaders that ``durabench.load`` is compared with, and the writers of their files.

Each loader returns a dict of CPU tensors with all their bytes in memory. The rivals come from the
``rivals`` extra, and are imported only where they are used.
"""

import inspect
import mmap
import os
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import safetensors.torch
import torch

import durabench
from durabench.checkpoint.io.memory import ADDRESSES

OURS = "durabench.load"
#: These are named in the target, so they run in every round however slow they are.
NAMED = ("torch.load", "safetensors")

#: No rival may look for an accelerator, or ask a cloud's metadata service about this machine.
_LOCAL_ONLY = {"JAX_PLATFORMS": "cpu", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
#: The index of a tensorizer file has a fixed size, so a bank with more tensors takes several files.
_TENSORIZER_MOST_TENSORS = 2048


class Loader(NamedTuple):
    """One way to load. Loaders with the same ``save`` share a file."""

    module: str
    save: Callable
    load: Callable

    def why_missing(self):
        """Import the loader's library. Return the reason if that fails, and otherwise ``None``."""
        os.environ.update(_LOCAL_ONLY)
        try:
            import_module(self.module)
        except ImportError as error:
            return f"{error}. Install durabench[rivals]"
        return None


def _save_ours(state, path):
    durabench.save(state, path)


def _save_torch(state, path):
    torch.save(state, path)


def _save_safetensors(state, path):
    safetensors.torch.save_file(state, path)


def _load_safetensors(path):
    """Map the file, and read a byte of each page. That is cheaper than a copy."""
    state = safetensors.torch.load_file(path)
    for tensor in state.values():
        start = tensor.data_ptr()
        ADDRESSES[start - start % mmap.PAGESIZE : start + tensor.nbytes : mmap.PAGESIZE].tobytes()
    return state


def _load_fastsafetensors(path):
    from fastsafetensors import fastsafe_open

    with fastsafe_open(path, device="cpu", nogds=True) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _load_runai(path):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        return dict(streamer.get_tensors())


def _save_tensorizer(state, path):
    from tensorizer import TensorSerializer

    os.mkdir(path)
    items = list(state.items())
    for first in range(0, len(items), _TENSORIZER_MOST_TENSORS):
        serializer = TensorSerializer(os.path.join(path, str(first)))
        serializer.write_state_dict(dict(items[first : first + _TENSORIZER_MOST_TENSORS]))
        serializer.close()


def _load_tensorizer(path):
    from tensorizer import TensorDeserializer

    state = {}
    for name in os.listdir(path):
        # With its default of one reader, it would leave the disk idle.
        with TensorDeserializer(os.path.join(path, name), device="cpu", num_readers=8) as file:
            state.update(file)
    return state


def _save_torchsnapshot(state, path):
    from torchsnapshot import Snapshot, StateDict

    Snapshot.take(path, {"state": StateDict(state)})


def _load_torchsnapshot(path):
    from torchsnapshot import Snapshot, StateDict

    state = StateDict()
    Snapshot(path).restore({"state": state})
    return dict(state)


def _orbax():
    import orbax.checkpoint as ocp

    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))


def _save_orbax(state, path):
    import ml_dtypes

    def as_array(tensor):
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()

    _orbax().save(path, {name: as_array(tensor) for name, tensor in state.items()})


def _load_orbax(path):
    def as_tensor(array):
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
        return torch.from_numpy(array)

    return {name: as_tensor(array) for name, array in _orbax().restore(path).items()}


LOADERS = {
    OURS: Loader("durabench.checkpoint.reader", _save_ours, lambda path: durabench.load(path)),
    "torch.load": Loader("torch", _save_torch, torch.load),
    "safetensors": Loader("safetensors", _save_safetensors, _load_safetensors),
    "fastsafetensors": Loader("fastsafetensors", _save_safetensors, _load_fastsafetensors),
    "runai-model-streamer": Loader("runai_model_streamer", _save_safetensors, _load_runai),
    "tensorizer": Loader("tensorizer", _save_tensorizer, _load_tensorizer),
    "torchsnapshot": Loader("torchsnapshot", _save_torchsnapshot, _load_torchsnapshot),
    "orbax-checkpoint": Loader("orbax.checkpoint", _save_orbax, _load_orbax),
}
# Newer releases of safetensors can read a file in the place of mapping it.
if "backend" in inspect.signature(safetensors.torch.load_file).parameters:
    LOADERS["safetensors with pread"] = Loader(
        "safetensors",
        _save_safetensors,
        lambda path: safetensors.torch.load_file(path, backend="pread"),
    )
