"""The states of a process's random generators, in a form that ``weights_only`` loads."""

import random
from typing import Any

import numpy as np
import torch


def capture() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state(legacy=True)
    kind, keys, *rest = numpy_state
    states = {
        "python": random.getstate(),
        "numpy": (kind, keys.tolist(), *rest),
        "torch": torch.get_rng_state(),
    }
    # Asking another rank's device would make a context on it.
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def restore(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
