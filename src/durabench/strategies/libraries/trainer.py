"""The adapter for Hugging Face's ``Trainer``: a save at every step, and ``resume_from_checkpoint``."""

from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from durabench.snippets.first_that_loads import first_that_loads
from durabench.snippets.one_line_fixes import one_line
from durabench.strategies.contract import DURABLE_CALLS, Layout, State, StrategySpec
from durabench.strategies.libraries import save_file
from durabench.strategies.libraries.extras import forget_launcher, require
from durabench.strategies.libraries.loop import SteppedLoop
from durabench.strategies.libraries.naming import variant_name
from durabench.strategies.libraries.numbered import newest_first
from durabench.strategies.libraries.stand_in_job import StandInJob

_TOTAL_LIMIT = 2
_ENDLESS_STEPS = 10**9


def _pausing(loop: SteppedLoop) -> Any:
    from transformers import TrainerCallback

    class Pausing(TrainerCallback):
        """A callback that pauses the loop before each step."""

        def on_step_begin(self, *arguments: Any, **more: Any) -> None:
            loop.pause()

    return Pausing()


class HuggingFaceTrainer:
    """Saves by running one step of a ``Trainer``.

    With ``fallback``, it resumes from the newest folder that loads, and not only from the newest.
    ``module`` is where its ``Trainer`` comes from.
    """

    def __init__(self, directory: Path, layout: Layout, fallback: bool, module: str) -> None:
        forget_launcher()
        self._module = module
        self._directory = directory
        self._layout = layout
        self._fallback = fallback
        self._job = StandInJob(layout)
        self._loop: SteppedLoop | None = None

    def save(self, state: State, step: int) -> None:
        if self._loop and self._loop.has_failed:
            # An error ends the library's loop. A job that goes on starts a new one, which resumes.
            self._loop = None
            self.load()
        loop = self._loop or self._train(resume=False)
        with self._job.holding(state):
            loop.step()

    def load(self) -> State | None:
        folders = newest_first(self._directory, r"checkpoint-([0-9]+)").values()
        if self._fallback:
            return first_that_loads(folders, lambda folder: self._resume(str(folder)))
        return self._resume(True) if folders else None

    def _resume(self, checkpoint: str | bool) -> State | None:
        # Build a new job, so that a failed attempt leaves nothing in the model or the optimizer.
        self._job = StandInJob(self._layout)
        with self._job.newly_built():
            self._train(checkpoint)
            return self._job.restored()

    def _train(self, resume: str | bool) -> SteppedLoop:
        from transformers import TrainingArguments

        arguments = TrainingArguments(
            output_dir=str(self._directory),
            save_strategy="steps",
            save_steps=1,
            save_total_limit=_TOTAL_LIMIT,
            max_steps=_ENDLESS_STEPS,
            use_cpu=True,
            dataloader_pin_memory=False,
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        self._loop = loop = SteppedLoop()
        trainer = import_module(self._module).Trainer(
            self._job.model,
            arguments,
            train_dataset=[{"sample": torch.ones(1)}],
            optimizers=(self._job.optimizer, None),
            callbacks=[_pausing(loop)],
        )
        loop.start(lambda: trainer.train(resume_from_checkpoint=resume))
        return loop


def spec(fallback: bool = False, durable: bool = False) -> StrategySpec:
    module = "durabench.integrations.trainer" if durable else "transformers.trainer"
    require("trainer", ["accelerate", "transformers.trainer", module])
    return StrategySpec(
        name=variant_name("trainer", {"fallback": fallback, "durable": durable}),
        format="own",
        build=lambda directory, layout: HuggingFaceTrainer(directory, layout, fallback, module),
        keeps=_TOTAL_LIMIT,
        # A resume holds the loaded weights in memory beside the model's own.
        copies=1,
        needs=DURABLE_CALLS if durable else frozenset({"rename"}),
        libraries=("transformers", "accelerate", "safetensors", "torch"),
        check=save_file.check,
        source=one_line("trainer") if durable else "",
        fix="" if durable else one_line("trainer"),
    )
