"""The adapter for ignite: a ``Checkpoint`` handler with a ``DiskSaver``, and ``load_objects``."""

from pathlib import Path
from typing import Any

from durabench.strategies.contract import Layout, State, StrategySpec
from durabench.strategies.libraries.extras import require
from durabench.strategies.libraries.numbered import newest_first
from durabench.strategies.libraries.stand_in_job import StandInJob


class Ignite:
    """Saves by running one epoch of an ignite engine, and resumes from the highest-numbered file."""

    def __init__(self, directory: Path, layout: Layout, n_saved: int, include_self: bool) -> None:
        from ignite.engine import Engine, Events
        from ignite.handlers import Checkpoint, DiskSaver

        self._directory = directory
        self._job = job = StandInJob(layout)
        self._engine = Engine(lambda engine, batch: None)
        objects = {"trainer": self._engine, "model": job.model, "optimizer": job.optimizer}
        saver = DiskSaver(directory, require_empty=False)
        self._handler = Checkpoint(objects, saver, n_saved=n_saved, include_self=include_self)
        self._engine.add_event_handler(Events.EPOCH_COMPLETED, self._handler)
        self._to_load: dict[str, Any] = dict(objects)
        if include_self:
            self._to_load["checkpointer"] = self._handler

    def save(self, state: State, step: int) -> None:
        with self._job.holding(state):
            self._engine.run([None], max_epochs=self._engine.state.epoch + 1)

    def load(self) -> State | None:
        # The library has no way to find the newest file.
        files = newest_first(self._directory, r"checkpoint_([0-9]+)\.pt")
        if not files:
            return None
        with self._job.newly_built():
            self._handler.load_objects(self._to_load, files[max(files)])
            return self._job.restored()


def spec(n_saved: int = 1, include_self: bool = True) -> StrategySpec:
    """Without ``include_self``, a resumed job never deletes the files from before the resume."""
    require("ignite", ["ignite.engine", "ignite.handlers"])
    return StrategySpec(
        name="ignite" if n_saved == 1 else f"ignite+keep{n_saved}",
        format="own",
        build=lambda directory, layout: Ignite(directory, layout, n_saved, include_self),
        keeps=n_saved if include_self else n_saved + 1,
        # It deletes the oldest checkpoint before it writes the new one.
        in_place=True,
        # A resume holds the loaded weights in memory beside the model's own.
        copies=1,
        needs=frozenset({"rename"}),
        libraries=("pytorch-ignite", "torch"),
    )
