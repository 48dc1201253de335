"""A storage writer for ``torch.distributed.checkpoint`` (dcp) whose checkpoints survive a crash.

The stock writer overwrites its files in place, and flushes neither its metadata nor a directory.
This one has the stock code write into a staging folder, which the coordinating rank then publishes.
The folder's name reaches the other ranks in their plans, so no collective is added.
"""

import copy
import dataclasses
import os
import pickle
import re
import stat
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.files import StrPath
from durabench.checkpoint.io import staging, trees
from durabench.checkpoint.publishing import Publication
from durabench.integrations.common import guards
from durabench.integrations.common.folder_save import check_shared
from durabench.integrations.common.series import Series, only_prefix

__all__ = ["FileSystemWriter", "latest"]

_METADATA, _DATA_SUFFIX = ".metadata", ".distcp"
_NUMBERED = re.compile(r"(.*?)[0-9]+")


@dataclasses.dataclass
class _Assignment:
    """Where one rank writes. The stock writer starts the name of each file with ``prefix``."""

    prefix: str
    staged: Path


class FileSystemWriter(filesystem.FileSystemWriter):
    """Takes the place of dcp's ``FileSystemWriter``, for ``save`` and ``async_save``.

    With ``keep``, the folder's name must end in a number, as in ``step-500``. Once a checkpoint is
    durable, its siblings with lower numbers are deleted until that many are left.
    """

    def __init__(
        self, path: StrPath, *arguments: Any, keep: int | None = None, **options: Any
    ) -> None:
        if keep is not None and keep < 1:
            raise ValueError(f"keep must be at least 1, not {keep}.")
        super().__init__(guards.local_path(path), *arguments, **options)
        # The stock fsync comes before Python has written out its buffer. Ours comes after the close.
        self.sync_files = False
        self._keep = keep
        self._publication: Publication | None = None

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        super().reset(checkpoint_id and guards.local_path(checkpoint_id))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Check the request. The stock method would also make the folder, and so show an empty one."""
        if not getattr(self, "use_collectives", True):
            raise guards.not_covered("use_collectives=False", "Leave that argument out")
        if not self.overwrite and trees.mode_of(Path(self.path, _METADATA)):
            raise RuntimeError(f"Checkpoint already exists in {self.path}, and overwrite is False.")
        if self._keep:
            self._series()
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._close()
        self._publication = Publication(self.path)
        staged = self._publication.staged
        staged.mkdir()
        # On some mounts the files are moved in one by one. With new names, they leave the old
        # checkpoint whole until its metadata is replaced.
        token = os.urandom(4).hex()
        return [
            dataclasses.replace(plan, storage_data=_Assignment(f"__{rank}_{token}_", staged))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        try:
            if getattr(planner, "_enable_plan_caching", False):
                raise guards.not_covered("enable_plan_caching", "Leave that argument out")
            staged = plan.storage_data.staged
            check_shared(staged)
            written = filesystem.FileSystemWriter.write_data(
                self._writing_in(staged), plan, planner
            )
            results = written.wait()
            if len(results) != len(plan.items):
                raise OSError("One of dcp's writer threads failed. Its error was printed above.")
            for name in sorted({result.storage_data.relative_path for result in results}):
                trees.flush(staged / name)
        except BaseException:
            self._close()
            raise
        return written

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        assert self._publication
        staged = self._publication.staged
        try:
            filesystem.FileSystemWriter.finish(self._writing_in(staged), metadata, results)
            _check_data(staged, metadata)
            self._publication.commit(keeps=lambda name: not _is_dcp_file(name))
        finally:
            self._close()
        if self._keep:
            self._series().rotate(Path(self.path), self._keep)

    def _writing_in(self, staged: Path) -> Any:
        """Return a copy that writes in the staging folder, but records the checkpoint's real name."""
        writer: Any = copy.copy(self)
        writer.path, writer.storage_meta = staged, self.storage_meta
        return writer

    def _series(self) -> Series:
        path = Path(self.path)
        if not (match := _NUMBERED.fullmatch(path.name)):
            raise ValueError(f"With keep, the name must end in a number, and {path.name} does not.")
        return Series(path.parent, match[1], is_checkpoint=_has_dcp_files)

    def _close(self) -> None:
        if self._publication:
            self._publication.close()
            self._publication = None


def latest(directory: StrPath, prefix: str | None = None) -> Path | None:
    """Return the whole checkpoint with the highest number, or ``None`` if there is no checkpoint.

    ``prefix`` is what comes before the number, such as ``"step-"``. It is needed only if the
    directory holds other numbered entries too.
    """
    folder = guards.local_path(directory)
    staging.recover(folder)
    prefix = only_prefix(folder) if prefix is None else prefix
    return Series(folder, prefix, is_checkpoint=_has_dcp_files).newest_whole(_check)


def _is_dcp_file(name: str) -> bool:
    return name.endswith((_DATA_SUFFIX, _METADATA))


def _has_dcp_files(path: Path) -> bool:
    return not stat.S_ISREG(trees.mode_of(path)) and any(map(_is_dcp_file, trees.names_in(path)))


def _check(folder: Path) -> None:
    try:
        metadata = filesystem.FileSystemReader(folder).read_metadata()
    except (EOFError, pickle.UnpicklingError):
        raise DamagedCheckpointError(f"{folder / _METADATA} is damaged.") from None
    _check_data(folder, metadata)


def _check_data(folder: Path, metadata: Metadata) -> None:
    """Raise unless every file is listed and is as long as the metadata says."""
    ends: dict[str, int] = {}
    for part in metadata.storage_data.values():
        ends[part.relative_path] = max(ends.get(part.relative_path, 0), part.offset + part.length)
    present = set(trees.names_in(folder))
    for name, end in ends.items():
        if name not in present:
            raise DamagedCheckpointError(f"{folder} is incomplete: it lacks {name}.")
        # NFS asks its server for the size only when a file is opened.
        with (folder / name).open("rb") as file:
            if os.fstat(file.fileno()).st_size < end:
                raise DamagedCheckpointError(f"{folder / name} is damaged: it is cut short.")
