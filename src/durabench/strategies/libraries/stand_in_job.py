"""The smallest training job that can hold a bank, for libraries that save a job and not a dict.

The job trains one weight. The bank's tensors named ``optimizer.*`` go into the optimizer's state,
which some libraries save to a file of its own, and the rest become the model's buffers. Training
changes none of them, and nothing casts them to another dtype.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from durabench.strategies.contract import Layout, State

_OPTIMIZER_PREFIX = "optimizer."
#: The key of the bank's tensors in the optimizer's state. It is not a parameter, so the optimizer
#: does not cast those tensors when it loads them.
_STATE_KEY: Any = "bank"
_PLACEHOLDER_BYTE = 0x5A


def placeholder_tensors(layout: Layout) -> State:
    """Return tensors to load into, filled with a byte that shows if a load skipped them.

    Uninitialized memory could hold an earlier step, and zeros can be real weights.
    """
    state = {name: torch.empty(shape, dtype=dtype) for name, (dtype, shape) in layout.items()}
    for tensor in state.values():
        tensor.view(-1).view(torch.uint8).fill_(_PLACEHOLDER_BYTE)
    return state


class OneWeightModel(torch.nn.Module):
    """A model with a single weight, so that a training step takes no time."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, sample: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (self.weight * sample).square().sum()}


class StandInJob:
    """A model and an optimizer that carry the bank's tensors.

    It holds them only during a save or a load, so it costs no memory of its own.
    """

    def __init__(self, layout: Layout) -> None:
        self.model = OneWeightModel()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        # Buffers get numbered names, because a tensor's own name may contain dots or clash with an
        # attribute of the module.
        names = (name for name in layout if not name.startswith(_OPTIMIZER_PREFIX))
        self._buffers = {name: f"tensor_{number}" for number, name in enumerate(names)}
        self._layout = layout
        self._restored: set[str] | None = None
        self.model.register_load_state_dict_pre_hook(self._note_restored)  # type: ignore[no-untyped-call]

    @contextmanager
    def holding(self, state: State) -> Iterator[None]:
        """Put these tensors into the job for the block, without copying them."""
        self._hold(state)
        try:
            yield
        finally:
            self._hold({})

    @contextmanager
    def newly_built(self) -> Iterator[None]:
        """Make the job look as it does after a restart: placeholder buffers, and an empty optimizer."""
        self._restored = None
        with self.holding(
            placeholder_tensors({name: self._layout[name] for name in self._buffers})
        ):
            yield

    def restored(self) -> State | None:
        """Return the tensors that the library loaded, or ``None`` if it started afresh."""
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
