"""A Hugging Face ``Trainer`` whose checkpoints survive a crash.

The stock class writes each folder in place, flushes nothing, and resumes from the highest number
unchecked. It has no hook around the write, so this is a subclass.
"""

import os
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from durabench.checkpoint.io import staging, trees
from durabench.integrations.common import guards, wholeness
from durabench.integrations.common.folder_save import all_ranks, saving_folder
from durabench.integrations.common.series import Series

__all__ = ["Trainer"]

guards.require_methods(
    transformers.Trainer, "_save_checkpoint", "_get_output_dir", "_push_from_checkpoint"
)
_PREFIX = f"{PREFIX_CHECKPOINT_DIR}-"
_TRAINING_STATE = ("optimizer*", "scheduler.pt", "rng_state*.pth")


class Trainer(transformers.Trainer):
    """Takes the place of ``transformers.Trainer``, with the same arguments.

    For one of its subclasses, put this class first: ``class Mine(Trainer, Seq2SeqTrainer): ...``.
    """

    #: The folder that stands in for the output directory while a checkpoint is written.
    _staging_dir: Path | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Train as the stock class does, but resume from the newest checkpoint that is whole."""
        self._refuse_bypasses()
        if resume_from_checkpoint:
            asked = resume_from_checkpoint
            resume_from_checkpoint = all_ranks().on_rank_zero(lambda: self._to_resume(asked))
        return super().train(resume_from_checkpoint, *arguments, **options)

    def _refuse_bypasses(self) -> None:
        if self.args.save_on_each_node:
            raise guards.not_covered("save_on_each_node", "Save to storage that the nodes share")
        for name, used in {
            "DeepSpeed": self.is_deepspeed_enabled,
            "XLA": is_torch_xla_available(),
            "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
        }.items():
            if used:
                raise guards.not_covered(name, "Use the stock Trainer, which is not crash-safe")

    def _to_resume(self, asked: Any) -> Any:
        series = Series(Path(self.args.output_dir), _PREFIX)
        # A script that asks get_last_checkpoint for the path means the same as one that says True.
        wants_newest = asked is True or series.is_newest(asked)
        staging.recover(series.directory)
        if not wants_newest:
            return asked
        newest = series.newest_whole(self._check)
        # With no checkpoint at all, the stock class raises its own error.
        return str(newest) if newest else asked

    def _check(self, folder: Path) -> None:
        needed = [TRAINER_STATE_NAME, *(() if self.args.save_only_model else _TRAINING_STATE)]
        wholeness.check_folder(folder, needed)
        wholeness.read_json(folder / TRAINER_STATE_NAME)

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **options: Any) -> None:
        self._refuse_bypasses()
        run_dir = self._get_output_dir(trial)
        final = os.path.join(run_dir, f"{_PREFIX}{self.state.global_step}")
        self._note_earlier_best(run_dir)
        with saving_folder(Path(final)) as staged:
            self._staging_dir = staged.parent
            try:
                super()._save_checkpoint(model, trial, *arguments, **options)
            finally:
                self._staging_dir = None
                is_best = self.state.best_model_checkpoint == str(staged)
                if is_best:
                    self.state.best_model_checkpoint = final
            if self.args.should_save:
                _require_state(staged)
                if is_best:
                    (staged / TRAINER_STATE_NAME).unlink()
                    self.state.save_to_json(str(staged / TRAINER_STATE_NAME))
        if self.args.push_to_hub:
            self._push_from_checkpoint(final)
        if self.args.should_save:
            limit = self.args.save_total_limit or 0
            Series(Path(run_dir), _PREFIX).rotate(
                Path(final), limit if limit > 0 else None, self.state.best_model_checkpoint
            )

    def _note_earlier_best(self, run_dir: str) -> None:
        """The stock class looks for the best checkpoint beside the new one, and would not find it."""
        if step := getattr(self.state, "best_global_step", None):
            folder = os.path.join(run_dir, f"{_PREFIX}{step}")
            if trees.mode_of(Path(folder)):
                self.state.best_model_checkpoint = folder

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging_dir or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        # The upload runs in the background, so it must get the folder's lasting name.
        if not self._staging_dir:
            super()._push_from_checkpoint(checkpoint_folder)


def _require_state(staged: Path) -> None:
    if not trees.mode_of(staged / TRAINER_STATE_NAME):
        raise guards.not_covered(
            "a _save_checkpoint that chooses its own folder",
            "Have it write below self._get_output_dir(trial)",
        )
