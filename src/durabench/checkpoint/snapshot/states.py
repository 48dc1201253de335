"""Turns one node's state into blobs, and back.

Each tensor becomes a blob. Everything else goes into one more blob, the outline, which is JSON.
"""

import base64
import json
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from durabench.checkpoint.blobs import types

NodeState = dict[str, Any]

_OUTLINE = "durabench/outline"
_SEQUENCES = {"list": list, "tuple": tuple}
#: Other kinds of dict are refused. They would load without their behaviour, and so fail only after a
#: resume.
_DICTS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


def to_blobs(state: Mapping[str, Any], stamp: object) -> dict[str, object]:
    """Return the state as blobs. ``stamp`` identifies this save, and ``stamp_of`` reads it back."""
    if not isinstance(state, Mapping):
        raise TypeError(f"A node's state must be a dict, not a {type(state).__name__}.")
    blobs: dict[str, object] = {_OUTLINE: b""}
    outline = _outline(state if type(state) in _DICTS.values() else dict(state), "", blobs)
    blobs[_OUTLINE] = json.dumps({"stamp": stamp, "state": outline}).encode()
    return blobs


def stamp_of(blobs: Mapping[str, Any]) -> object:
    return json.loads(blobs[_OUTLINE])["stamp"] if _OUTLINE in blobs else None


def from_blobs(blobs: Mapping[str, Any]) -> NodeState:
    state: NodeState = _rebuild(json.loads(blobs[_OUTLINE])["state"], blobs)
    return state


def _outline(value: Any, place: str, blobs: dict[str, object]) -> object:
    """Return the value as JSON data, and add the tensors in it to ``blobs``."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Tensor):
        return _tensor(value, place, blobs)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        copy = types.copy_of_array(value)
        return {"array" if isinstance(value, np.ndarray) else "scalar": _tensor(copy, place, blobs)}
    if type(value) in _SEQUENCES.values():
        items = [_outline(item, f"{place}/{n}", blobs) for n, item in enumerate(value)]
        return {type(value).__name__: items}
    if type(value) in _DICTS.values():
        pairs = [
            [_outline(key, place, blobs), _outline(item, f"{place}/{key}", blobs)]
            for key, item in value.items()
        ]
        # A module's state dict keeps the versions of its layers in ``_metadata``.
        if (versions := getattr(value, "_metadata", None)) is not None:
            return {"module": pairs, "versions": _outline(versions, place, blobs)}
        return {type(value).__name__: pairs}
    raise TypeError(
        f"The state's {place[1:]!r} is of type {type(value).__name__}, which a snapshot cannot hold. "
        "Use tensors, arrays, numbers, strings, bytes, lists, tuples and plain dicts. An object with "
        "state_dict() and load_state_dict() goes in Job(state=...), which a resumed job has too."
    )


def _tensor(tensor: Tensor, place: str, blobs: dict[str, object]) -> object:
    name = place[1:] or "/"
    types.check_dense(name, tensor)
    while name in blobs:
        name += "'"
    outline: dict[str, object] = {"tensor": name, "requires_grad": tensor.requires_grad}
    if tensor.dtype in types.DTYPES:
        blobs[name] = tensor
        return outline
    blobs[name] = types.to_words(tensor)
    return {**outline, "dtype": types.dtype_name(tensor.dtype), "shape": list(tensor.shape)}


def _rebuild(outline: Any, blobs: Mapping[str, Any]) -> Any:
    match outline:
        case {"tensor": name, "requires_grad": requires_grad}:
            tensor = blobs[name]
            if "dtype" in outline:
                tensor = types.from_words(tensor, outline["dtype"], outline["shape"])
            return tensor.detach().requires_grad_(requires_grad)
        case {"array": tensor}:
            return _rebuild(tensor, blobs).cpu().numpy()
        case {"scalar": tensor}:
            return _rebuild(tensor, blobs).cpu().numpy()[()]
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"module": pairs, "versions": versions}:
            module: Any = _rebuild({"OrderedDict": pairs}, blobs)
            module._metadata = _rebuild(versions, blobs)
            return module
        case dict():
            ((kind, items),) = outline.items()
            if kind in _DICTS:
                return _DICTS[kind]({_rebuild(k, blobs): _rebuild(v, blobs) for k, v in items})
            return _SEQUENCES[kind](_rebuild(item, blobs) for item in items)
    return outline
