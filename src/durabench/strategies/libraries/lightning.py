"""The adapter for Lightning: ``ModelCheckpoint(save_last=True)``, and ``fit(ckpt_path="last")``."""

import atexit
import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from durabench.strategies.contract import Layout, State, StrategySpec
from durabench.strategies.libraries import staging
from durabench.strategies.libraries.extras import forget_launcher, require
from durabench.strategies.libraries.loop import SteppedLoop
from durabench.strategies.libraries.stand_in_job import StandInJob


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


class Lightning:
    """Saves by running one step of a Lightning trainer.

    Lightning writes a temporary file first. With ``stage_beside``, that file is in the checkpoint's
    own directory, and otherwise it is under ``TMPDIR``.
    """

    def __init__(self, directory: Path, layout: Layout, stage_beside: bool) -> None:
        forget_launcher()
        self._directory = directory
        self._job = StandInJob(layout)
        self._stage_beside = stage_beside
        self._loop: SteppedLoop | None = None
        if not stage_beside:
            staging.sweep()

    def save(self, state: State, step: int) -> None:
        loop = self._loop or self._fit(ckpt_path=None)
        with self._job.holding(state), self._tmpdir() as folder, staging.temporary_files_in(folder):
            loop.step()

    def load(self) -> State | None:
        with self._job.newly_built():
            self._fit(ckpt_path="last")
            return self._job.restored()

    def _fit(self, ckpt_path: str | None) -> SteppedLoop:
        from lightning.pytorch import Trainer
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning.pytorch.plugins.environments import LightningEnvironment

        trainer = Trainer(
            default_root_dir=self._directory,
            callbacks=[ModelCheckpoint(self._directory, every_n_train_steps=1, save_last=True)],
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


def spec(stage_beside: bool = False) -> StrategySpec:
    modules = ["lightning.pytorch", "lightning.pytorch.plugins.environments"]
    require("lightning", modules, lazy=["fsspec.implementations.chained"])
    if not stage_beside:
        _sweep_at_exit()
    return StrategySpec(
        name="lightning+tmpdir" if stage_beside else "lightning",
        format="own",
        build=lambda directory, layout: Lightning(directory, layout, stage_beside),
        # It keeps the newest step twice: under its own name, and as last.ckpt.
        keeps=2,
        # It serializes the whole checkpoint into memory before it writes.
        copies=1,
        libraries=("lightning", "fsspec", "torch"),
    )
