"""Small real jobs for each framework, which the tests run with the stock class and with ours."""

import os
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from durabench.system.processes.children import call_forked

LIMIT_S = 120


def forked(function):
    """Run a job in a child, since frameworks keep global state. Return its result and its warnings."""

    def recording():
        torch.set_num_threads(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = function()
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
        return result, " ".join(str(warning.message) for warning in caught)

    return call_forked(recording, LIMIT_S)


def run(function):
    return forked(function)[0]


def as_under_torchrun(rank):
    """Set the launcher's variables in a child that already has its process group."""
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_RUN_ID="test")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 1))

    def forward(self, points, labels=None):
        return {"loss": self.layers(points).square().mean()}


def points():
    torch.manual_seed(0)
    return torch.randn(8, 4)


def batches():
    return DataLoader(TensorDataset(points()), batch_size=2, shuffle=True)


def weights(model):
    return [parameter.detach().flatten().tolist() for parameter in model.parameters()]


def flip_a_tensors_bit(path):
    """Damage the first tensor of a file from ``torch.save``, in a way that ``torch.load`` misses."""
    data = bytearray(path.read_bytes())
    record = data.index(b"/data/0")
    data[data.index(b"PK", record) - 1] ^= 1
    path.write_bytes(data)


def names(folder):
    return sorted(os.listdir(folder))
