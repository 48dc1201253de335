"""An ``Accelerator`` whose ``save_state`` survives a crash.

The stock method deletes old checkpoints first, writes in place, and flushes nothing. No hook runs
after it, so this is a subclass.
"""

import errno
import itertools
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import accelerate
import torch.distributed as dist

from durabench.checkpoint.io import staging, trees
from durabench.integrations.common import guards, wholeness
from durabench.integrations.common.folder_save import all_ranks, saving_folder
from durabench.integrations.common.series import Series

__all__ = ["Accelerator"]

_PREFIX = "checkpoint_"
#: These write through engines of their own, which may still be at work when ``save_state`` returns.
_NOT_COVERED = ("DEEPSPEED", "MEGATRON_LM", "XLA")
#: How long the main process waits for the others to call ``save_state`` too.
_ROLL_CALL_S = 300
_roll_calls = itertools.count()


class Accelerator(accelerate.Accelerator):
    """Takes the place of ``accelerate.Accelerator``, with the same arguments."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.distributed_type.name in _NOT_COVERED:
            raise guards.not_covered(
                self.distributed_type.name, "Use the stock Accelerator, which is not crash-safe"
            )
        if self.project_configuration.save_on_each_node:
            raise guards.not_covered("save_on_each_node", "Save to storage that the nodes share")

    def save_state(self, output_dir: Any = None, *arguments: Any, **options: Any) -> Path:
        """Return once the checkpoint is durable, and delete old ones only then. All ranks must call."""
        project = self.project_configuration
        automatic, iteration = project.automatic_checkpoint_naming, project.iteration
        if not automatic and output_dir is None:
            raise ValueError("Give save_state a folder, or turn on automatic_checkpoint_naming.")
        _roll_call()
        final = all_ranks().on_rank_zero(self._next_folder) if automatic else Path(output_dir)
        # The stock load_state takes anything in the folder of checkpoints for one of them.
        stage_in = Path(self.project_dir) if automatic else None
        try:
            with saving_folder(final, stage_in) as staged:
                project.automatic_checkpoint_naming = False
                super().save_state(str(staged), *arguments, **options)
        finally:
            project.automatic_checkpoint_naming = automatic
            # After an error the name may be taken or not, so the next save must not reuse it.
            project.iteration = iteration + 1
        if automatic and self.is_main_process:
            self._series().rotate(final, project.total_limit)
        return final

    def load_state(self, input_dir: Any = None, *arguments: Any, **options: Any) -> None:
        """Load the newest whole checkpoint or the one named, and number later saves after all of them."""
        ranks, project = all_ranks(), self.project_configuration
        super().load_state(
            ranks.on_rank_zero(lambda: self._to_load(input_dir)), *arguments, **options
        )
        if project.automatic_checkpoint_naming:
            series = self._series()
            taken = ranks.on_rank_zero(lambda: list(map(series.number, series.members())))
            project.iteration = max(project.iteration, max(taken, default=-1) + 1)

    def _series(self) -> Series:
        return Series(Path(self.project_dir, "checkpoints"), _PREFIX)

    def _next_folder(self) -> Path:
        folder = self._series().directory / f"{_PREFIX}{self.save_iteration}"
        if trees.mode_of(folder):
            raise ValueError(
                f"Checkpoint directory {folder} already exists. Call load_state first to resume, "
                "or save to another project_dir."
            )
        return folder

    def _to_load(self, asked: Any) -> str | None:
        if self.project_configuration.automatic_checkpoint_naming:
            series = self._series()
            wants_newest = asked is None or series.is_newest(os.path.expanduser(asked))
            for directory in (Path(self.project_dir), series.directory):
                staging.recover(directory)
            if wants_newest:
                if not (newest := series.newest_whole(_check)):
                    place = str(series.directory)
                    raise FileNotFoundError(errno.ENOENT, "There is no checkpoint yet", place)
                return str(newest)
        if asked is None:
            return None
        folder = Path(os.path.realpath(os.path.expanduser(asked)))
        staging.recover(folder.parent)
        # A folder with no manifest may be one that its user put together, and is theirs to judge.
        if wholeness.listed_files(folder) is not None:
            _check(folder)
        return str(os.path.expanduser(asked))


def _check(folder: Path) -> None:
    # Accelerate writes the random states after the weights and the optimizer.
    wholeness.check_folder(folder, ["random_states_*.pkl"])


def _roll_call() -> None:
    """Raise on the main process if it calls alone, as many scripts do. A collective would hang."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    store, call = dist.distributed_c10d._get_default_store(), next(_roll_calls)
    keys = [f"durabench/save_state/{call}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], "here")
    if dist.get_rank() == 0:
        try:
            store.wait(keys, timedelta(seconds=_ROLL_CALL_S))
        except RuntimeError as error:
            raise RuntimeError(
                f"Only some processes called save_state within {_ROLL_CALL_S} s, so nothing was "
                "saved. Call it on all of them, outside any `if accelerator.is_main_process`."
            ) from error
        for key in keys:
            store.delete_key(key)
