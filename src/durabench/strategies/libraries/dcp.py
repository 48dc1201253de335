"""The adapter for ``torch.distributed.checkpoint``: ``save`` or ``async_save``, and ``load``.

With a process group, every rank calls these together on one directory, each with its own keys.
Without one, the library works alone unasked, so nothing passes ``no_dist``, which older releases lack.
"""

import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from durabench.snippets.first_that_loads import first_that_loads
from durabench.snippets.one_line_fixes import one_line
from durabench.strategies.contract import DURABLE_CALLS, Layout, RankSupport, State, StrategySpec
from durabench.strategies.libraries.extras import require
from durabench.strategies.libraries.naming import variant_name
from durabench.strategies.libraries.stand_in_job import placeholder_tensors

_KEPT_STEPS = 2
#: A step that is saved again gets a folder of its own, with a count after the step.
_STEP = re.compile(r"step-([0-9]+)(?:-([0-9]+))?")
#: The library writes this file last, once every rank's data is flushed.
_METADATA = ".metadata"
_DURABLE = "durabench.integrations.dcp"
_LAZY = "torch.distributed.checkpoint._fsspec_filesystem"


class DcpOneFolder:
    """Saves every step to the same ``checkpoint_id``, over the step before."""

    def __init__(self, directory: Path, layout: Layout, background: bool) -> None:
        import torch.distributed.checkpoint as dcp

        self._dcp: Any = dcp
        self._directory = directory
        self._layout = layout
        self._background = background
        self._in_flight: list[Future[None]] = []

    def save(self, state: State, step: int) -> Future[None] | None:
        # Allow one save at a time, as the library's tutorial advises.
        wait(self._in_flight)
        save = self._dcp.async_save if self._background else self._dcp.save
        with self._unwrapped_errors():
            saving = save(state, **self._destination(step))
        if not self._background:
            self._rotate(step)
            return None
        acknowledged: Future[None] = Future()
        self._in_flight = [acknowledged]
        saving.add_done_callback(lambda saved: self._finish(saved, step, acknowledged))
        return acknowledged

    def load(self) -> State | None:
        wait(self._in_flight)
        return first_that_loads(self._folders_to_try(), self._load_from)

    def _load_from(self, folder: Path) -> State:
        state = placeholder_tensors(self._layout)
        with self._unwrapped_errors():
            self._dcp.load(state, checkpoint_id=folder)
        return state

    def _destination(self, step: int) -> dict[str, object]:
        return {"checkpoint_id": self._folder(step)}

    def _folder(self, step: int) -> Path:
        return self._directory / "checkpoint"

    def _folders_to_try(self) -> list[Path]:
        # An empty folder is no checkpoint. A faster rank may already have made it for its first
        # save, but no rank writes in it before all have begun to save.
        folder = self._folder(0)
        return [folder] if folder.is_dir() and os.listdir(folder) else []

    def _rotate(self, step: int) -> None:
        """Delete old checkpoints. With one folder there are none."""

    def _finish(self, saved: Future[object], step: int, acknowledged: Future[None]) -> None:
        try:
            with self._unwrapped_errors():
                saved.result()
            self._rotate(step)
        except BaseException as error:
            acknowledged.set_exception(error)
        else:
            acknowledged.set_result(None)

    @contextmanager
    def _unwrapped_errors(self) -> Iterator[None]:
        """Raise the underlying error in place of the library's ``CheckpointException``.

        That class does not derive from ``Exception``, and its message buries the cause in a
        traceback.
        """
        try:
            yield
        except self._dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise cause from None


class DurableDcp(DcpOneFolder):
    """Saves with durabench's ``FileSystemWriter``, and still loads with the stock reader."""

    def _destination(self, step: int) -> dict[str, object]:
        from durabench.integrations.dcp import FileSystemWriter

        return {"storage_writer": FileSystemWriter(self._folder(step))}


class DcpFolderPerStep(DcpOneFolder):
    """Saves each step to a folder of its own.

    The library neither deletes old folders nor chooses one to resume from, so this class does both.
    It resumes from the newest folder that has metadata, or with ``fallback`` from the newest that loads.
    """

    def __init__(self, directory: Path, layout: Layout, background: bool, fallback: bool) -> None:
        super().__init__(directory, layout, background)
        self._fallback = fallback

    def _folder(self, step: int) -> Path:
        # Only finished folders count, so all ranks agree: none is finished until all have begun it.
        repeats = [repeat for other, repeat in self._finished() if other == step]
        return self._directory / (f"step-{step}-{max(repeats) + 1}" if repeats else f"step-{step}")

    def _folders(self) -> dict[tuple[int, int], Path]:
        """Return each folder by its step and its count of repeats, the newest first."""
        paths = self._directory.iterdir() if self._directory.is_dir() else ()
        matches = ((_STEP.fullmatch(path.name), path) for path in paths)
        found = {(int(match[1]), int(match[2] or 0)): path for match, path in matches if match}
        return dict(sorted(found.items(), reverse=True))

    def _finished(self) -> dict[tuple[int, int], Path]:
        return {key: path for key, path in self._folders().items() if (path / _METADATA).exists()}

    def _folders_to_try(self) -> list[Path]:
        finished = list(self._finished().values())
        return finished if self._fallback else finished[:1]

    def _rotate(self, step: int) -> None:
        if not dist.is_initialized() or dist.get_rank() == 0:
            folders = [path for (other, _), path in self._folders().items() if other <= step]
            for folder in folders[_KEPT_STEPS:]:
                shutil.rmtree(folder)


def spec(
    steps: bool = False, background: bool = False, fallback: bool = False, durable: bool = False
) -> StrategySpec:
    require("dcp", ["torch.distributed.checkpoint"], lazy=[_LAZY, _DURABLE])
    options = {"steps": steps, "async": background, "fallback": fallback, "durable": durable}

    def build(directory: Path, layout: Layout) -> DcpOneFolder:
        if steps:
            return DcpFolderPerStep(directory, layout, background, fallback)
        return (DurableDcp if durable else DcpOneFolder)(directory, layout, background)

    return StrategySpec(
        name=variant_name("dcp", options),
        format="own",
        build=build,
        keeps=_KEPT_STEPS if steps else 1,
        in_place=not (steps or durable),
        copies=1 if background else 0,
        needs=DURABLE_CALLS,
        libraries=("torch",),
        stateless=True,
        rank_support=RankSupport.COLLECTIVE_IN_ONE_DIRECTORY,
        source=one_line("dcp") if durable else "",
        fix="" if durable else one_line("dcp"),
    )
