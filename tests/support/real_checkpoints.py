"""Helpers for the tests of banks that are made from real checkpoints."""

import zipfile

import torch

from durabench.banks.bank import Bank
from durabench.banks.checkpoints import checkpoint_spec
from durabench.banks.fingerprint import raw_bytes


def state_of(path):
    return Bank(checkpoint_spec(path)).state


def notes_of(path):
    return " ".join(note.message for note in checkpoint_spec(path).notes)


def described(state):
    """Return a state in a form that == compares bit for bit, whatever its dtypes."""
    return {name: (t.dtype, t.shape, raw_bytes(t).tobytes()) for name, t in state.items()}


def storage_bytes(path):
    """Return how many bytes of tensor data ``torch.save`` wrote, going by its zip archive alone."""
    with zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist() if "/data/" in entry.filename)


def one_of_each_dtype(can_hold):
    """Return a tensor of every dtype of this torch for which ``can_hold(tensor)`` does not raise."""
    state = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        name = str(dtype).removeprefix("torch.")
        if name.startswith("q"):
            continue  # A quantized tensor cannot be made from its bits alone.
        data = torch.arange(12 * dtype.itemsize) % (2 if dtype is torch.bool else 100)
        tensor = data.to(torch.uint8).view(dtype).reshape(3, 4)
        try:
            can_hold(tensor)
        except Exception:
            continue
        state[name] = tensor
    return dict(sorted(state.items()))
