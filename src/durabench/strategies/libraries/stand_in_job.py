"""The least training job that holds a bank: one weight to train, and the bank's tensors as state.

Tensors named ``optimizer.*`` go into the optimizer, which some libraries save to a file of its own. The
rest are the model's buffers. Training touches neither, and nothing casts them.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from durabench.strategies.contract import Layout, State

_OPTIMIZER_PREFIX = "optimizer."
#: Not a parameter, so the optimizer restores what is under this key in its own dtype.
_STATE_KEY: Any = "bank"
_UNTOUCHED_BYTE = 0x5A
_LAUNCHER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"),
)


def placeholder_tensors(layout: Layout) -> State:
    """Tensors to load into. Fresh memory could hold an earlier step, and zeros can be real weights."""
    state = {name: torch.empty(shape, dtype=dtype) for name, (dtype, shape) in layout.items()}
    for tensor in state.values():
        tensor.view(-1).view(torch.uint8).fill_(_UNTOUCHED_BYTE)
    return state


def forget_launcher() -> None:
    """Under torchrun or MPI, a library would else wait on the network for ranks that never come."""
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)


class OneWeightModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, sample: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (self.weight * sample).square().sum()}


class StandInJob:
    """Holds tensors only while a save or a load is under way, so it costs no memory of its own."""

    def __init__(self, layout: Layout) -> None:
        self.model = OneWeightModel()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        # A tensor's own name may have dots, or be that of a module's attribute.
        names = (name for name in layout if not name.startswith(_OPTIMIZER_PREFIX))
        self._buffers = {name: f"tensor_{number}" for number, name in enumerate(names)}
        self._layout = layout
        self._restored: set[str] | None = None
        self.model.register_load_state_dict_pre_hook(self._note_restored)  # type: ignore[no-untyped-call]

    @contextmanager
    def holding(self, state: State) -> Iterator[None]:
        """Makes these very tensors the job's, with no copy."""
        self._hold(state)
        try:
            yield
        finally:
            self._hold({})

    @contextmanager
    def newly_built(self) -> Iterator[None]:
        """The job as a restart finds it: a model with no step's values, and an empty optimizer."""
        self._restored = None
        with self.holding(
            placeholder_tensors({name: self._layout[name] for name in self._buffers})
        ):
            yield

    def restored(self) -> State | None:
        """What the library has loaded, without what it skipped. ``None`` if it started afresh."""
        if self._restored is None:
            return None
        loaded = ((name, key) for name, key in self._buffers.items() if key in self._restored)
        state = {name: self.model.get_buffer(key) for name, key in loaded}
        return {**state, **self.optimizer.state.get(_STATE_KEY, {})}

    def _hold(self, state: State) -> None:
        for name, key in self._buffers.items():
            self.model.register_buffer(key, state.get(name))
        self.optimizer.state[_STATE_KEY] = {
            name: tensor for name, tensor in state.items() if name not in self._buffers
        }

    def _note_restored(self, _: object, saved: State, prefix: str, *rest: object) -> None:
        self._restored = {key.removeprefix(prefix) for key in saved}
