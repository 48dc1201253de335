"""The adapter for Accelerate: ``save_state`` with automatic names and a limit, and ``load_state``."""

import shutil
from importlib import import_module
from pathlib import Path

from durabench.snippets.first_that_loads import first_that_loads
from durabench.snippets.one_line_fixes import one_line
from durabench.strategies.contract import DURABLE_CALLS, Layout, State, StrategySpec
from durabench.strategies.libraries import save_file
from durabench.strategies.libraries.extras import forget_launcher, require
from durabench.strategies.libraries.naming import variant_name
from durabench.strategies.libraries.numbered import newest_first
from durabench.strategies.libraries.stand_in_job import StandInJob


class Accelerate:
    """Saves with Accelerate. With ``fallback``, it resumes from the newest folder that loads."""

    #: Where its ``Accelerator`` comes from.
    module = "accelerate"

    def __init__(self, directory: Path, layout: Layout, total_limit: int, fallback: bool) -> None:
        from accelerate.utils import ProjectConfiguration

        forget_launcher()
        self._checkpoints = directory / "checkpoints"
        self._fallback = fallback
        self._job = StandInJob(layout)
        self._project = ProjectConfiguration(
            str(directory), automatic_checkpoint_naming=True, total_limit=total_limit
        )
        self._accelerator = import_module(self.module).Accelerator(
            cpu=True, project_config=self._project
        )
        self._accelerator.prepare(self._job.model, self._job.optimizer)
        self._passed_over: list[Path] = []

    def save(self, state: State, step: int) -> None:
        # Remove the damaged folders that the resume skipped. Accelerate refuses to reuse their
        # names, and would delete older, good checkpoints before them.
        while self._passed_over:
            shutil.rmtree(self._passed_over.pop())
        with self._job.holding(state):
            self._accelerator.save_state()

    def load(self) -> State | None:
        folders = self._folders().values()
        if self._fallback:
            return first_that_loads(folders, self._resume)
        return self._resume(None) if folders else None

    def _folders(self) -> dict[int, Path]:
        return newest_first(self._checkpoints, r"checkpoint_([0-9]+)")

    def _resume(self, chosen: Path | None) -> State | None:
        with self._job.newly_built():
            self._accelerator.load_state(str(chosen) if chosen else None)
            state = self._job.restored()
        folders = self._folders()
        resumed = next(number for number, folder in folders.items() if chosen in (None, folder))
        # ``load_state`` leaves the count at zero, and the library asks its user to set it.
        self._project.iteration = resumed + 1
        self._passed_over = [folder for number, folder in folders.items() if number > resumed]
        return state


class DurableAccelerate(Accelerate):
    """Uses durabench's ``Accelerator``, which also numbers the saves after a resume."""

    module = "durabench.integrations.accelerate"

    def _resume(self, chosen: Path | None) -> State | None:
        with self._job.newly_built():
            self._accelerator.load_state()
            return self._job.restored()


def spec(total_limit: int = 2, fallback: bool = False, durable: bool = False) -> StrategySpec:
    adapter = DurableAccelerate if durable else Accelerate
    require("accelerate", ["accelerate", adapter.module])
    return StrategySpec(
        name=variant_name("accelerate", {"fallback": fallback, "durable": durable}),
        format="own",
        build=lambda directory, layout: adapter(directory, layout, total_limit, fallback),
        keeps=total_limit,
        # The stock class deletes the oldest checkpoint before it writes the new one.
        in_place=not durable,
        # A resume holds the loaded weights in memory beside the model's own.
        copies=1,
        needs=DURABLE_CALLS if durable else frozenset({"rename"}),
        libraries=("accelerate", "safetensors", "torch"),
        check=save_file.check,
        source=one_line("accelerate") if durable else "",
        fix="" if durable else one_line("accelerate"),
    )
