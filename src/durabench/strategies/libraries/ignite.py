"""The adapter for ignite: a ``Checkpoint`` handler with a ``DiskSaver``, and ``load_objects``."""

from importlib import import_module
from pathlib import Path
from typing import Any

from durabench.snippets.first_that_loads import first_that_loads
from durabench.snippets.one_line_fixes import one_line
from durabench.strategies.contract import DURABLE_CALLS, Layout, State, StrategySpec
from durabench.strategies.libraries.extras import require
from durabench.strategies.libraries.naming import variant_name
from durabench.strategies.libraries.numbered import newest_first
from durabench.strategies.libraries.stand_in_job import StandInJob


class Ignite:
    """Saves by running one epoch of an ignite engine, and resumes from the highest-numbered file.

    With ``fallback``, it resumes from the highest-numbered file that loads.
    """

    #: Where its ``DiskSaver`` comes from.
    module = "ignite.handlers"

    def __init__(
        self, directory: Path, layout: Layout, n_saved: int, include_self: bool, fallback: bool
    ) -> None:
        from ignite.engine import Engine
        from ignite.handlers import Checkpoint

        self._directory = directory
        self._fallback = fallback
        self._job = job = StandInJob(layout)
        self._engine = Engine(lambda engine, batch: None)
        objects = {"trainer": self._engine, "model": job.model, "optimizer": job.optimizer}
        saver = import_module(self.module).DiskSaver(directory, require_empty=False)
        self._handler = Checkpoint(objects, saver, n_saved=n_saved, include_self=include_self)
        self._to_load: dict[str, Any] = dict(objects)
        if include_self:
            self._to_load["checkpointer"] = self._handler

    def save(self, state: State, step: int) -> None:
        with self._job.holding(state):
            self._engine.run([None], max_epochs=self._engine.state.epoch + 1)
            # An engine whose handler has raised an error does nothing in its next run. So the
            # handler is called here, and a job can go on after a failed save.
            self._handler(self._engine)

    def load(self) -> State | None:
        # The library has no way to find the newest file.
        files = list(newest_first(self._directory, r"checkpoint_([0-9]+)\.pt").values())
        return first_that_loads(files if self._fallback else files[:1], self._resume)

    def _resume(self, file: Path) -> State | None:
        with self._job.newly_built():
            self._handler.load_objects(self._to_load, file)
            return self._job.restored()


class DurableIgnite(Ignite):
    """Uses durabench's ``DiskSaver``, which also finds the file to resume from."""

    module = "durabench.integrations.ignite"

    def load(self) -> State | None:
        file = self._handler.save_handler.latest()
        return self._resume(file) if file else None


def spec(
    n_saved: int = 1, include_self: bool = False, fallback: bool = False, durable: bool = False
) -> StrategySpec:
    """Describe the strategy. The defaults are the library's own.

    Without ``include_self``, a resumed job never deletes the files from before the resume. A crash then
    sends it back to those, where a job that never resumed would have nothing left. The durable
    variant always has it, so that no such file can hide a loss.
    """
    adapter = DurableIgnite if durable else Ignite
    require("ignite", ["ignite.engine", "ignite.handlers", adapter.module])
    options = {f"keep{n_saved}": n_saved != 1, "include-self": include_self, "fallback": fallback}
    include_self |= durable
    return StrategySpec(
        name=variant_name("ignite", options | {"durable": durable}),
        format="own",
        build=lambda directory, layout: adapter(directory, layout, n_saved, include_self, fallback),
        keeps=n_saved if include_self else n_saved + 1,
        # The stock class deletes the oldest checkpoint before it writes the new one.
        in_place=not durable,
        # A resume holds the loaded weights in memory beside the model's own.
        copies=1,
        needs=DURABLE_CALLS if durable else frozenset({"rename"}),
        libraries=("pytorch-ignite", "torch"),
        source=one_line("ignite") if durable else "",
        fix="" if durable else one_line("ignite"),
    )
