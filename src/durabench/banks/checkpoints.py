"""Makes a bank from a real checkpoint. The file is only read, and no code in its pickle is run."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from durabench.banks.spec import BankSpec, TensorSpec
from durabench.checkpoint.format import trees
from durabench.records.errors import BadInputError

_PICKLED_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_WAY_OUT = "Give a .pt or .safetensors file, or a model folder that holds some."


class _InertObject:
    """Stands in for any class or function that a pickle names, such as a run's arguments."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # A model folder often holds the same weights in several formats, so use only the first found.
    for pattern in ("*", "**/*"):
        for suffixes in ((".safetensors",), _PICKLED_SUFFIXES):
            if found := sorted(p for p in path.glob(pattern) if p.suffix.lower() in suffixes):
                return found
    return []


def _unpickle(path: Path) -> object:
    zipped = zipfile.is_zipfile(path)
    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
    stand_ins: list[Any] = [(_InertObject, name) for name in unknown]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def _dense_tensors(tree: object) -> Iterator[tuple[str, torch.Tensor]]:
    for place, tensor in trees.tensors(tree):
        if tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized):
            yield ".".join(map(str, place)) or "tensor", tensor.detach()


def _tensors_in(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    if path.suffix.lower() != ".safetensors":
        yield from _dense_tensors(_unpickle(path))
        return
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118 (the file is not iterable)
            yield name, file.get_tensor(name)


def read_tensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield every dense tensor under a unique name. The files are mapped, not read, where possible."""
    taken: set[str] = set()
    for file in _files(path):
        for name, tensor in _tensors_in(file):
            unique, repeats = name, 1
            while unique in taken:
                repeats += 1
                unique = f"{name}_{repeats}"
            taken.add(unique)
            yield unique, tensor


def checkpoint_spec(path: Path, seed: int = 0) -> BankSpec:
    if not path.exists():
        raise BadInputError(f"The checkpoint {path} does not exist. {_WAY_OUT}")
    try:
        tensors = [TensorSpec(name, t.dtype, tuple(t.shape)) for name, t in read_tensors(path)]
    except Exception as error:
        # Torch's message starts by advising weights_only=False, which is unsafe. Keep only the
        # reason, which comes further down.
        reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().split("\n")[0][:200]
        if "weights_only" in reason:
            reason = "its pickle asks for more than tensors"
        raise BadInputError(
            f"Cannot read tensors from {path}: {reason or type(error).__name__}. {_WAY_OUT}"
        ) from None
    spec = BankSpec(path.absolute().name, seed, tuple(tensors), source=path.absolute())
    if not spec.size_bytes:
        raise BadInputError(f"There are no tensors in {path}. {_WAY_OUT}")
    return spec
