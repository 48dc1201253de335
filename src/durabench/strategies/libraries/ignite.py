"""The adapter for ignite: a ``Checkpoint`` handler with a ``DiskSaver``, and ``load_objects``."""

from pathlib import Path
from typing import Any

from durabench.snippets.first_that_loads import first_that_loads
from durabench.strategies.contract import Layout, State, StrategySpec
from durabench.strategies.libraries.extras import require
from durabench.strategies.libraries.naming import variant_name
from durabench.strategies.libraries.numbered import newest_first
from durabench.strategies.libraries.stand_in_job import StandInJob


class Ignite:
    """Saves by running one epoch of an ignite engine, and resumes from the highest-numbered file.

    With ``fallback``, it resumes from the highest-numbered file that loads.
    """

    def __init__(
        self, directory: Path, layout: Layout, n_saved: int, include_self: bool, fallback: bool
    ) -> None:
        from ignite.engine import Engine, Events
        from ignite.handlers import Checkpoint, DiskSaver

        self._directory = directory
        self._fallback = fallback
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
        files = list(newest_first(self._directory, r"checkpoint_([0-9]+)\.pt").values())
        return first_that_loads(files if self._fallback else files[:1], self._resume)

    def _resume(self, file: Path) -> State | None:
        with self._job.newly_built():
            self._handler.load_objects(self._to_load, file)
            return self._job.restored()


def spec(n_saved: int = 1, include_self: bool = False, fallback: bool = False) -> StrategySpec:
    """Describe the strategy. The defaults are the library's own.

    Without ``include_self``, a resumed job never deletes the files from before the resume. A crash then
    sends it back to those, where a job that never resumed would have nothing left.
    """
    require("ignite", ["ignite.engine", "ignite.handlers"])
    options = {f"keep{n_saved}": n_saved != 1, "include-self": include_self, "fallback": fallback}
    return StrategySpec(
        name=variant_name("ignite", options),
        format="own",
        build=lambda directory, layout: Ignite(directory, layout, n_saved, include_self, fallback),
        keeps=n_saved if include_self else n_saved + 1,
        # It deletes the oldest checkpoint before it writes the new one.
        in_place=True,
        # A resume holds the loaded weights in memory beside the model's own.
        copies=1,
        needs=frozenset({"rename"}),
        libraries=("pytorch-ignite", "torch"),
    )
