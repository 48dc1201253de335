"""What the durable ``ModelCheckpoint`` adds to Lightning's, in either of its two packages.

A ``CheckpointIO`` plugin alone is not enough. The callback itself deletes and remakes the ``last``
link, deletes a step's file before ``last.ckpt`` has moved on, and chooses what to resume from. So the
callback is the one line, and it installs the IO.

Lightning does not save the random generators either. Without them, a resumed run would repeat the
shuffles and the dropout of its first epochs.
"""

import warnings
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from durabench.integrations.common import guards, lightning_resume, random_states
from durabench.integrations.common.folder_save import all_ranks
from durabench.integrations.common.lightning_io import DurableCheckpointIO

#: The stock class finds its folder with this private method.
_RESOLVE_DIRECTORY = "_ModelCheckpoint__resolve_ckpt_dir"
OVERRIDDEN = (
    *("_find_last_checkpoints", "_link_checkpoint", "_remove_checkpoint", "_save_last_checkpoint"),
    _RESOLVE_DIRECTORY,
)
_RANDOM_STATES = "durabench_random_states"

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


class DurableCheckpointing(_Stock):
    """Goes before a package's ``ModelCheckpoint`` among the bases of its replacement."""

    #: ``lightning.pytorch`` or ``pytorch_lightning``.
    _package: ClassVar[ModuleType]
    _to_remove: tuple[str, ...] = ()
    last_model_path: str
    _loaded_states: dict[str, Any] | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._refuse_bypasses(trainer)
        super().setup(trainer, pl_module, stage)
        guards.local_path(self.dirpath)
        self._install(trainer.strategy).start()

    def _refuse_bypasses(self, trainer: Any) -> None:
        strategy = type(trainer.strategy)
        if strategy.save_checkpoint is not self._package.strategies.Strategy.save_checkpoint:
            raise guards.not_covered(
                f"Lightning's {strategy.__name__}, which saves in a way of its own",
                "Use DDP, or save through durabench.integrations.dcp",
            )
        for other in trainer.checkpoint_callbacks:
            links = getattr(other, "save_last", None) == "link"
            if links and not isinstance(other, DurableCheckpointing):
                raise guards.not_covered(
                    "a stock ModelCheckpoint that has save_last='link'",
                    "Use durabench's for it too",
                )

    def _install(self, strategy: Any) -> DurableCheckpointIO:
        io, plugins = strategy.checkpoint_io, self._package.plugins.io
        if isinstance(io, DurableCheckpointIO):
            return io
        background = type(io) is plugins.AsyncCheckpointIO
        stock = io.checkpoint_io if background else io
        if type(stock) is not plugins.TorchCheckpointIO:
            raise guards.not_covered(
                f"the plugin {type(stock).__name__}",
                "Leave it out, or have it write inside `with durabench.publish(path)`",
            )
        strategy.checkpoint_io = durable = DurableCheckpointIO(stock, background)
        return durable

    def _link_checkpoint(self, trainer: Any, filepath: str, linkpath: str) -> None:
        if trainer.is_global_zero:
            trainer.strategy.checkpoint_io.link_checkpoint(filepath, linkpath)
        trainer.strategy.barrier()

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        # last.ckpt may still point to this file, or name it as the best.
        self._to_remove += (filepath,)

    def _save_last_checkpoint(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        """Lightning ends every round of saves with this call, even with ``save_last`` off."""
        doomed_before, self._to_remove = self._to_remove, ()
        super()._save_last_checkpoint(trainer, *arguments, **options)
        doomed, self._to_remove = (*doomed_before, *self._to_remove), ()
        for filepath in doomed:
            super()._remove_checkpoint(trainer, filepath)

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        directory = guards.local_path(getattr(self, _RESOLVE_DIRECTORY)(trainer))
        equals = self.CHECKPOINT_EQUALS_CHAR if self.auto_insert_metric_name else None

        def files(template: str) -> list[Path]:
            return lightning_resume.files_named(directory, template, equals, self.FILE_EXTENSION)

        lasts, others = files(self.CHECKPOINT_NAME_LAST), []
        # Lightning chooses among the callbacks' answers by time alone. So a callback that keeps the
        # best files must not offer them while another keeps the last.
        is_kept = any(getattr(other, "save_last", None) for other in trainer.checkpoint_callbacks)
        if not self.save_weights_only and (self.save_last or not is_kept):
            others = files(self.filename or self.CHECKPOINT_JOIN_CHAR.join(["{epoch}", "{step}"]))
        if not is_kept:
            # These are left from a run that had save_last on.
            lasts, others = [], lasts + others
        if newest := lightning_resume.newest_whole(directory, lasts, others):
            return {str(newest)}
        if self.dirpath is None and trainer.loggers:
            warnings.warn(
                f"The logger chose {directory}, and may choose a new folder at each start. "
                "Give ModelCheckpoint a dirpath, so that a restart finds its checkpoints.",
                stacklevel=2,
            )
        return set()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        # After a fit in spawned workers, this process has never run ``setup``.
        self._install(trainer.strategy)
        if _RANDOM_STATES not in checkpoint:
            checkpoint[_RANDOM_STATES] = all_ranks().on_each(random_states.capture)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        states = checkpoint.get(_RANDOM_STATES, ())
        # With another number of ranks, the run cannot go on as it would have anyway.
        if trainer.state.fn == "fit" and len(states) == trainer.world_size:
            self._loaded_states = states[trainer.global_rank]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_fit_start(trainer, pl_module)
        if self._loaded_states:
            random_states.restore(self._loaded_states)
        # The first checkpoint is written before the callback has a last.ckpt to record. Lightning
        # would go on with last-v1.ckpt, and leave last.ckpt stale or dangling.
        resumed_here = trainer.ckpt_path and Path(self.best_model_path).is_relative_to(self.dirpath)
        if resumed_here and self.save_last:
            self.last_model_path = self.last_model_path or self.format_checkpoint_name(
                {}, self.CHECKPOINT_NAME_LAST
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        # By now Lightning has made an iterator over the data, which draws a random number. At the
        # start of an epoch an unbroken run does so too, but in the middle of one it does not.
        if self._loaded_states and not trainer.is_last_batch:
            random_states.restore(self._loaded_states)
        self._loaded_states = None
