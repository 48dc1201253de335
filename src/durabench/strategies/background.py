"""``+async``: a copy into reused memory, then the blocking recipe on a thread."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from durabench.phases import Phase, timed
from durabench.strategies.contract import State, Strategy


class InBackground:
    """One save is in flight at a time. Its error is its future's."""

    def __init__(self, saver: Strategy) -> None:
        self._saver = saver
        self._thread = ThreadPoolExecutor(1, "recipe")
        self._in_flight: list[Future[object]] = []
        self._snapshot: State = {}
        self._phases_s: dict[str, float] = {}

    @property
    def phases_s(self) -> dict[str, float]:
        return {**self._phases_s, **getattr(self._saver, "phases_s", {})}

    @property
    def io_mode(self) -> str:
        return getattr(self._saver, "io_mode", "")

    def save(self, state: State, step: int) -> Future[object]:
        # The save before this one may still be reading the snapshot.
        wait(self._in_flight)
        self._phases_s = {}
        with timed(self._phases_s, Phase.SNAPSHOT):
            self._snapshot = {name: self._copy(name, tensor) for name, tensor in state.items()}
        self._in_flight = [self._thread.submit(self._saver.save, self._snapshot, step)]
        return self._in_flight[0]

    def load(self) -> State | None:
        wait(self._in_flight)
        return self._saver.load()

    def _copy(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        kept = self._snapshot.get(name)
        if kept is None or (kept.dtype, kept.shape) != (tensor.dtype, tensor.shape):
            kept = torch.empty(tensor.shape, dtype=tensor.dtype)
        return kept.copy_(tensor.detach())
