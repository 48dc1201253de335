"""The shapes of bank. A shape says which tensors a bank has, and can be made to any size."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from durabench.banks.spec import BankSpec, TensorSpec
from durabench.records.errors import BadInputError
from durabench.records.names import choose
from durabench.records.sizes import KIB, TIB, format_size

MIN_SIZE_BYTES = 4 * KIB
_MAX_SIZE_BYTES = 16 * TIB
_IMAGE = (3, 224, 224)
_BATCH = 256
_TINY_BYTES = 64 * KIB
_TINY_COUNTS = (2000, 100_000)
# Each parameter has a bf16 weight, an fp32 master copy, and two fp32 Adam moments.
_BYTES_PER_PARAMETER = 14

_Parameters = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class _DecoderShape:
    """The dimensions of a Llama-like transformer."""

    layers: int
    hidden: int
    key_value: int
    feed_forward: int
    vocabulary: int

    def parameters(self) -> _Parameters:
        hidden = self.hidden
        layer = {
            "attention_norm": (hidden,),
            "attention.query": (hidden, hidden),
            "attention.key": (self.key_value, hidden),
            "attention.value": (self.key_value, hidden),
            "attention.output": (hidden, hidden),
            "mlp_norm": (hidden,),
            "mlp.gate": (self.feed_forward, hidden),
            "mlp.up": (self.feed_forward, hidden),
            "mlp.down": (hidden, self.feed_forward),
        }
        return {
            "embedding": (self.vocabulary, hidden),
            **{f"layers.{n}.{name}": s for n in range(self.layers) for name, s in layer.items()},
            "norm": (hidden,),
            "head": (self.vocabulary, hidden),
        }

    @property
    def size_bytes(self) -> int:
        return sum(map(math.prod, self.parameters().values())) * _BYTES_PER_PARAMETER

    def fitted(self, size_bytes: int) -> "_DecoderShape":
        """Return a model with the same number of layers, and the largest widths that fit the size."""
        factor = math.sqrt(size_bytes / self.size_bytes)
        widths = (self.hidden, self.key_value, self.feed_forward, self.vocabulary)
        while True:
            model = _DecoderShape(self.layers, *(int(width * factor) for width in widths))
            if model.size_bytes <= size_bytes:
                return model
            factor *= 0.999


_MODELS = {
    "llama3-8b": _DecoderShape(32, 4096, 1024, 14336, 128256),
    "llama3-70b": _DecoderShape(80, 8192, 1024, 28672, 128256),
}


def _with_optimizer(parameters: _Parameters) -> list[TensorSpec]:
    roles = (
        ("model", torch.bfloat16, 0.02, False),
        ("optimizer.master", torch.float32, 0.02, False),
        ("optimizer.exp_avg", torch.float32, 1e-3, False),
        ("optimizer.exp_avg_sq", torch.float32, 1e-3, True),
    )
    return [
        TensorSpec(f"{role}.{name}", dtype, shape, deviation, squared)
        for role, dtype, deviation, squared in roles
        for name, shape in parameters.items()
        if math.prod(shape)
    ]


def _flat(count: int, size_bytes: int) -> list[TensorSpec]:
    return [TensorSpec(f"tensor.{n}", torch.float32, (size_bytes // 4,)) for n in range(count)]


def _huge(size_bytes: int) -> list[TensorSpec]:
    images = size_bytes // (math.prod(_IMAGE) * 4)
    batch = min(_BATCH, images // 2)
    if not batch:
        return _flat(2, size_bytes // 2)
    return [
        TensorSpec(f"tensor.{n}", torch.float32, (min(batch, images - first), *_IMAGE))
        for n, first in enumerate(range(0, images, batch))
    ]


def _transformer(size_bytes: int) -> list[TensorSpec]:
    # Like real models, this one is 64 wider for each layer that it has. A layer holds about 12 *
    # width**2 parameters, so the size grows with the cube of the number of layers.
    layers = max(1, int((size_bytes / _BYTES_PER_PARAMETER / (12 * 64**2)) ** (1 / 3)))
    width = 64 * layers
    model = _DecoderShape(layers, width, width // 4, width * 7 // 2, width * 16)
    return _with_optimizer(model.fitted(size_bytes).parameters())


def _tiny(size_bytes: int) -> list[TensorSpec]:
    fewest, most = _TINY_COUNTS
    each_bytes = max(min(_TINY_BYTES, size_bytes // fewest), 64, size_bytes // most) // 4 * 4
    return _flat(size_bytes // each_bytes, each_bytes)


def _mixed(size_bytes: int) -> list[TensorSpec]:
    return _with_optimizer({"weight": (size_bytes // _BYTES_PER_PARAMETER // 2, 2)})


def _model(name: str) -> Callable[[int], list[TensorSpec]]:
    return lambda size_bytes: _with_optimizer(_MODELS[name].fitted(size_bytes).parameters())


SHAPES: dict[str, Callable[[int], list[TensorSpec]]] = {
    "huge": _huge,
    "transformer": _transformer,
    "tiny": _tiny,
    "giant": lambda size_bytes: _flat(1, size_bytes),
    "mixed": _mixed,
    **{name: _model(name) for name in _MODELS},
}


def full_size_bytes(shape: str) -> int | None:
    """Return the size of the real checkpoint that a shape stands for, or ``None`` if there is none."""
    return _MODELS[shape].size_bytes if shape in _MODELS else None


def bank_spec(shape: str, size_bytes: int, seed: int = 0) -> BankSpec:
    """Describe a bank of exactly this size. Bytes that the shape leaves over go into small tensors."""
    shape = choose("bank shape", shape, SHAPES)
    if not MIN_SIZE_BYTES <= size_bytes <= _MAX_SIZE_BYTES:
        raise BadInputError(
            f"A bank holds from {format_size(MIN_SIZE_BYTES)} to {format_size(_MAX_SIZE_BYTES)}, "
            f"not {format_size(size_bytes)}. Give a size between the two, with its unit, as in --size 2GiB."
        )
    tensors = SHAPES[shape](size_bytes)
    floats, odd_bytes = divmod(size_bytes - sum(tensor.size_bytes for tensor in tensors), 4)
    if floats:
        tensors.append(TensorSpec("remainder", torch.float32, (floats,)))
    if odd_bytes:
        tensors.append(TensorSpec("remainder_bytes", torch.uint8, (odd_bytes,)))
    full_bytes = full_size_bytes(shape)
    return BankSpec(
        shape, seed, tuple(tensors), scale=size_bytes / full_bytes if full_bytes else None
    )
