"""Identifies which step a loaded state is, from its contents alone and with no reference copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from durabench.banks.bank import Bank
from durabench.banks.keys import tensor_key
from durabench.banks.spec import TensorSpec

_CHUNK_BYTES = 1 << 18
_NAMED_TENSORS = 4


@dataclass(frozen=True)
class Loaded:
    """What a loader returned: the step that it matches bit for bit, or else what is wrong with it."""

    step: int | None
    detail: str = ""
    #: It has the right tensors, and their values are not those of any one step.
    wrong_values: bool = False


@dataclass(frozen=True)
class _TensorDigest:
    """What is kept of one tensor at step 0, to recognize it later."""

    spec: TensorSpec
    #: The first eight bytes, or all of them if there are fewer.
    head: bytes
    digest: bytes


def raw_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """Return the tensor's bytes. They are not copied if it is contiguous and on the CPU."""
    if not tensor.numel():
        return np.empty(0, np.uint8)
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def _xored(data: bytes, key: int) -> bytes:
    return bytes(a ^ b for a, b in zip(data, key.to_bytes(8, "little"), strict=False))


def _digest_without(key: int, data: NDArray[np.uint8]) -> bytes:
    """Return the digest of the data after undoing the key, which gives the data at step 0."""
    digest = xxhash.xxh3_128()
    whole_bytes = len(data) // 8 * 8
    buffer = np.empty(min(whole_bytes, _CHUNK_BYTES) // 8, np.uint64)
    for start in range(0, whole_bytes, _CHUNK_BYTES):
        words = data[start : min(start + _CHUNK_BYTES, whole_bytes)].view(np.uint64)
        digest.update(np.bitwise_xor(words, np.uint64(key), out=buffer[: len(words)]).data)
    digest.update(_xored(data[whole_bytes:].tobytes(), key))
    return digest.digest()


def _some(names: Sequence[object]) -> str:
    more = f" and {len(names) - _NAMED_TENSORS} more" if len(names) > _NAMED_TENSORS else ""
    return ", ".join(str(name)[:100] for name in names[:_NAMED_TENSORS]) + more


class Fingerprint:
    """A 128-bit digest of each of a bank's tensors at step 0, from which any step can be recognized."""

    def __init__(self, bank: Bank) -> None:
        self._digests = {}
        for spec, tensor in zip(bank.spec.tensors, bank.state.values(), strict=True):
            data, key = raw_bytes(tensor), tensor_key(spec, bank.step)
            head = _xored(data[:8].tobytes(), key)
            self._digests[spec.name] = _TensorDigest(spec, head, _digest_without(key, data))

    def identify(self, state: object, steps: Sequence[int]) -> Loaded:
        """Return which of ``steps`` the state is, or why it is none of them."""
        if not isinstance(state, Mapping):
            return Loaded(None, f"returned a {type(state).__name__}, not a dict of tensors")
        if faults := self._wrong_form(state):
            return Loaded(None, "; ".join(faults))
        matches = {name: self._steps_of(name, state[name], steps) for name in self._digests}
        if common := set.intersection(*matches.values()):
            # Only a bank of a few bytes can match two steps. Choose the older, so that the doubt
            # counts against the strategy.
            return Loaded(min(common))
        if wrong := [name for name, found in matches.items() if not found]:
            return Loaded(None, f"values of no step in {_some(wrong)}", wrong_values=True)
        by_step: dict[int, list[str]] = {}
        for name, found in matches.items():
            # A frozen tensor fits every step, and so is no part of the mixture.
            if self._digests[name].spec.period:
                by_step.setdefault(max(found), []).append(name)
        mixed = (f"step {step} in {_some(names)}" for step, names in sorted(by_step.items()))
        return Loaded(None, "steps are mixed: " + "; ".join(mixed), wrong_values=True)

    def _wrong_form(self, state: Mapping[object, object]) -> list[str]:
        """Return what is wrong with the state's names, types and shapes."""
        faults: dict[str, list[object]] = {}
        for name in state.keys() - self._digests.keys():
            faults.setdefault("unexpected", []).append(name)
        for name, expected in self._digests.items():
            tensor = state.get(name)
            if name not in state:
                fault = "missing"
            elif not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                fault = "not a dense tensor"
            elif tensor.dtype != expected.spec.dtype:
                fault = "wrong dtype"
            elif tuple(tensor.shape) != tuple(expected.spec.shape):
                fault = "wrong shape"
            elif tensor.is_meta:
                fault = "no values"
            else:
                continue
            faults.setdefault(fault, []).append(name)
        return [f"{fault}: {_some(names)}" for fault, names in faults.items()]

    def _steps_of(self, name: str, tensor: torch.Tensor, steps: Sequence[int]) -> set[int]:
        expected, data = self._digests[name], raw_bytes(tensor)
        # The first word reveals the key, so only a step with that key needs the whole tensor hashed.
        head = int.from_bytes(data[:8].tobytes(), "little")
        head_key = head ^ int.from_bytes(expected.head, "little")
        keys = {step: tensor_key(expected.spec, step) for step in steps}
        right = {
            key
            for key in set(keys.values())
            if key % (1 << 8 * len(expected.head)) == head_key
            and _digest_without(key, data) == expected.digest
        }
        return {step for step, key in keys.items() if key in right}
