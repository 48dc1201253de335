"""ignite's ``DiskSaver`` and ``ModelCheckpoint``, with checkpoints that survive a crash.

ignite asks its save handler to remove the oldest checkpoint before it asks it to save the new one.
This handler puts the removal off until the new one is durable.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ignite.distributed as idist
from ignite import handlers

from durabench.checkpoint.format.tensor_pickles import PROTOCOL
from durabench.checkpoint.io import trees
from durabench.checkpoint.writer import save
from durabench.integrations.common import guards, wholeness
from durabench.integrations.common.parents import make_durable_parent
from durabench.integrations.common.series import Series, only_prefix

__all__ = ["DiskSaver", "ModelCheckpoint"]

#: ignite's own suffix, and those that a ``filename_pattern`` is likely to put in its place.
_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".bin")


class DiskSaver(handlers.DiskSaver):
    """Takes the place of ``ignite.handlers.DiskSaver``, with the same arguments."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if idist.has_xla_support:
            raise guards.not_covered("XLA", "Use the stock DiskSaver, which is not crash-safe")
        super().__init__(*arguments, **options)
        self._just_removed: set[str] = set()
        # Several handlers may share this saver. After a failed save, another handler's success
        # must not delete the checkpoint that the failed one was to replace.
        self._to_remove: defaultdict[object, set[str]] = defaultdict(set)

    def __call__(
        self,
        checkpoint: Mapping[str, Any],
        filename: str,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if idist.get_rank() != self.save_on_rank:
            return
        facts = metadata or {}
        replaced = self._to_remove[facts.get("basename"), facts.get("score_name")]
        replaced |= self._just_removed
        self._just_removed = set()
        for names in self._to_remove.values():
            names.discard(filename)
        path = self.dirname / filename
        make_durable_parent(path)
        # With the protocol named, arrays are pickled as torch would, so that weights_only reads them.
        save(checkpoint, path, **{"pickle_protocol": PROTOCOL, **self.kwargs})
        while replaced:
            (self.dirname / replaced.pop()).unlink(missing_ok=True)

    def remove(self, filename: str) -> None:
        """Delete the file once the next save is durable."""
        if idist.get_rank() == self.save_on_rank:
            self._just_removed.add(filename)

    def latest(self, prefix: str | None = None) -> Path | None:
        """Return the whole checkpoint with the highest number, or ``None`` if there is no checkpoint.

        ``prefix`` is what comes before the number, such as ``"checkpoint_"``. It is needed only if
        the folder holds other ``.pt`` files too.
        """
        names = [name for name in trees.names_in(self.dirname) if name.startswith(prefix or "")]
        suffix = next(
            (end for end in _SUFFIXES if any(name.endswith(end) for name in names)), ".pt"
        )
        start = only_prefix(self.dirname, suffix) if prefix is None else prefix
        newest = Series(self.dirname, start, suffix).newest_whole(wholeness.check_torch_file)
        if prefix and names and not newest:
            raise ValueError(
                f"{names[0]} starts with {prefix!r}, but is not named by a number alone."
            )
        return newest


class ModelCheckpoint(handlers.ModelCheckpoint):
    """Takes the place of ``ignite.handlers.ModelCheckpoint``. Its ``save_handler`` has ``latest``."""

    save_handler: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        stock = self.save_handler
        self.save_handler = DiskSaver(
            stock.dirname, require_empty=False, save_on_rank=stock.save_on_rank, **stock.kwargs
        )
