"""Rebuilds one of the model's crash states from its recording."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue

from durabench.engines.engine import Rebuilt
from durabench.engines.model import disk, recording, wording
from durabench.engines.model.persistence import History
from durabench.engines.model.states import ModelledState, TreeEntry, tree
from durabench.engines.model.trace import DIRECTORY_NAME
from durabench.records.errors import BadInputError
from durabench.records.schema import Outcome
from durabench.records.sizes import format_size
from durabench.records.verdicts import Fault
from durabench.system.scratch.folders import remove_tree


class _StateLocator(BaseModel):
    """Names one crash state of a kept recording. An outcome stores it as ``replay``."""

    recording: str
    state: ModelledState


def locator(name: str, state: ModelledState) -> dict[str, JsonValue]:
    return _StateLocator(recording=name, state=state).model_dump(mode="json")


@contextmanager
def rebuilt(outcome: Outcome, recordings: Path, scratch: Path) -> Iterator[Rebuilt]:
    """Build the state in a folder under ``scratch``, which is gone when the block ends."""
    folder = Path(tempfile.mkdtemp(prefix="model-", dir=scratch)).resolve()
    try:
        lines = _rebuild(outcome.replay or {}, outcome.fault, recordings, folder / "root")
        yield Rebuilt(folder / "root" / DIRECTORY_NAME, lines)
    finally:
        remove_tree(folder)


def _rebuild(stored: dict[str, Any], fault: Fault, recordings: Path, root: Path) -> list[str]:
    name = str(stored.get("recording"))
    try:
        state = _StateLocator.model_validate(stored).state
        with recording.opened(recordings, name) as (trace, data):
            history = History(trace)
            if not trace.start <= state.cut <= len(trace.steps):
                raise ValueError("the cut lies outside it")
            if not set(state.undone) <= set(history.pending_names(state.cut)):
                raise ValueError("the state undoes what it cannot")
            items = tree(history, state)
            _check_room(items, root.parent)
            disk.build(items, data, root)
        _check_directory(root)
    except (ValueError, OverflowError, OSError) as error:
        raise recording.damaged(name, error) from None
    lost = wording.losses(history, state)
    ending = ["kill"] if fault is Fault.KILL else ["power cut"]
    return wording.operations(history, state) + ending + lost


def _check_room(items: list[TreeEntry], folder: Path) -> None:
    needed_bytes = sum({item.number: item.size_bytes for item in items}.values())
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise BadInputError(
            f"The state takes {format_size(needed_bytes)}, and {format_size(free_bytes)} is free. "
            "Make room, or replay it elsewhere."
        )


def _check_directory(root: Path) -> None:
    """Refuse a directory that is a link to elsewhere, since the caller will list and copy it."""
    directory = Path(os.path.realpath(root / DIRECTORY_NAME))
    if not directory.is_relative_to(root) or not directory.is_dir():
        raise ValueError("its directory is not a directory")
