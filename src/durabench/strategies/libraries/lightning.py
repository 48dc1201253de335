"""The adapter for Lightning: ``ModelCheckpoint(save_last=True)``, and ``fit(ckpt_path="last")``."""

import atexit
import functools
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from durabench.snippets.first_that_loads import first_that_loads
from durabench.snippets.one_line_fixes import one_line
from durabench.strategies.contract import DURABLE_CALLS, Layout, State, StrategySpec
from durabench.strategies.libraries import staging
from durabench.strategies.libraries.extras import forget_launcher, require
from durabench.strategies.libraries.loop import SteppedLoop
from durabench.strategies.libraries.naming import variant_name
from durabench.strategies.libraries.stand_in_job import StandInJob

#: The names that ``ModelCheckpoint`` gives. It adds ``-v1``, ``-v2`` and so on to one that is taken.
_CHECKPOINT = re.compile(
    r"(?:last|epoch=[0-9]+-step=(?P<step>[0-9]+))(?:-v(?P<version>[0-9]+))?\.ckpt"
)


def _module(job: StandInJob, loop: SteppedLoop) -> Any:
    """Return the job as a ``LightningModule`` that pauses the loop before each step."""
    from lightning.pytorch import LightningModule

    class PausingModule(LightningModule):
        """The stand-in job, in the form that Lightning trains."""

        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return job.optimizer

        def on_train_batch_start(self, batch: torch.Tensor, batch_idx: int) -> None:
            loop.pause()

        def training_step(self, batch: torch.Tensor, batch_idx: int) -> Any:
            return self.model(batch)

    return PausingModule()


def checkpoints_to_try(directory: Path) -> list[Path]:
    """Return the checkpoints to resume from: ``last.ckpt``, and then the steps from the newest down."""
    ranks = {
        path: (match["step"] is None, int(match["step"] or 0), int(match["version"] or 0))
        for path in directory.iterdir()
        if (match := _CHECKPOINT.fullmatch(path.name))
    }
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


class Lightning:
    """Saves by running one step of a Lightning trainer.

    Lightning writes a temporary file first. With ``stage_beside``, that file is in the checkpoint's
    own directory, and otherwise it is under ``TMPDIR``. With ``fallback``, it resumes from the file
    of the newest step that loads if ``last.ckpt`` does not. ``module`` is where its
    ``ModelCheckpoint`` comes from.
    """

    def __init__(
        self, directory: Path, layout: Layout, stage_beside: bool, fallback: bool, module: str
    ) -> None:
        forget_launcher()
        self._module = module
        self._directory = directory
        self._layout = layout
        self._job = StandInJob(layout)
        self._stage_beside = stage_beside
        self._fallback = fallback
        self._loop: SteppedLoop | None = None
        if not stage_beside:
            staging.sweep()

    def save(self, state: State, step: int) -> None:
        if self._loop and self._loop.has_failed:
            # An error ends the library's loop. A job that goes on starts a new one, which resumes.
            self._loop = None
            self.load()
        loop = self._loop or self._fit(ckpt_path=None)
        with self._job.holding(state), self._tmpdir() as folder, staging.temporary_files_in(folder):
            loop.step()

    def load(self) -> State | None:
        if self._fallback:
            paths = checkpoints_to_try(self._directory)
            return first_that_loads(paths, lambda path: self._resume(str(path)))
        return self._resume("last")

    def _resume(self, ckpt_path: str) -> State | None:
        # Build a new job, so that a failed attempt leaves nothing in the model or the optimizer.
        self._job = StandInJob(self._layout)
        with self._job.newly_built():
            self._fit(ckpt_path)
            return self._job.restored()

    def _fit(self, ckpt_path: str | None) -> SteppedLoop:
        from lightning.pytorch import Trainer
        from lightning.pytorch.plugins.environments import LightningEnvironment

        callback = import_module(self._module).ModelCheckpoint
        trainer = Trainer(
            default_root_dir=self._directory,
            callbacks=[callback(self._directory, every_n_train_steps=1, save_last=True)],
            max_epochs=-1,
            accelerator="cpu",
            devices=1,
            # This keeps Lightning to one process, even inside a cluster's job.
            plugins=[LightningEnvironment()],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        self._loop = loop = SteppedLoop()
        module, batches = _module(self._job, loop), itertools.repeat(torch.ones(1))
        loop.start(lambda: trainer.fit(module, batches, ckpt_path=ckpt_path))
        return loop

    @contextmanager
    def _tmpdir(self) -> Iterator[Path]:
        if self._stage_beside:
            yield self._directory
            return
        with staging.private_folder() as folder:
            yield folder


@functools.cache
def _sweep_at_exit() -> None:
    atexit.register(staging.sweep)


def spec(stage_beside: bool = False, fallback: bool = False, durable: bool = False) -> StrategySpec:
    module = "durabench.integrations.lightning" if durable else "lightning.pytorch.callbacks"
    modules = ["lightning.pytorch", "lightning.pytorch.plugins.environments", module]
    require("lightning", modules, lazy=["fsspec.implementations.chained"])
    options = {"tmpdir": stage_beside, "fallback": fallback, "durable": durable}
    # The durable callback makes no use of TMPDIR, and so needs no folder there.
    stage_beside |= durable
    if not stage_beside:
        _sweep_at_exit()
    return StrategySpec(
        name=variant_name("lightning", options),
        format="own",
        build=lambda directory, layout: Lightning(
            directory, layout, stage_beside, fallback, module
        ),
        # It keeps the newest step twice: under its own name, and as last.ckpt.
        keeps=2,
        # A resume holds the loaded weights in memory beside the model's own. The stock save also
        # serializes the whole checkpoint into memory.
        copies=1,
        needs=DURABLE_CALLS if durable else frozenset(),
        libraries=("lightning", "fsspec", "torch"),
        source=one_line("lightning") if durable else "",
        fix="" if durable else one_line("lightning"),
    )
