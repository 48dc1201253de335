"""A block recording as it is stored beside the result, in a folder for each search.

``base.*`` is the log of making the filesystem and its starting state. ``SCHEDULE.*`` is a trial's
log, and ``SCHEDULE.json`` its manifest, which is written last.
"""

import os
import shutil
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import BaseModel, Field

from durabench.engines.block.log import data_path, index_path
from durabench.engines.block.trace import Cut, Mark
from durabench.records.schema import Count

VERSION: Final = 1
BASE: Final = "base"

#: A name is one part of a path, so that a recording from anyone can lead nowhere else.
_Name = Annotated[str, Field(pattern=r"^[^/\x00.][^/\x00]{0,200}$")]


class Manifest(BaseModel):
    """All that a trial's logs do not tell: the filesystem, and what the writer was doing."""

    format: Literal["durabench-block"] = "durabench-block"
    version: Literal[1] = VERSION
    filesystem: str
    disk_bytes: Count
    start: Count
    marks: list[Mark]


class CutLocator(BaseModel):
    """Names one crash state of a kept recording. An outcome stores it as ``replay``."""

    version: Literal[1] = VERSION
    recording: _Name
    schedule: _Name
    cut: Cut


def manifest_path(folder: Path, schedule: str) -> Path:
    return folder / f"{schedule}.json"


def keep(logs: Path, schedule: str, manifest: Manifest, folder: Path) -> None:
    """Store a trial. Logs are linked where they can be, and a failure leaves no part behind."""
    folder.mkdir(parents=True, exist_ok=True)
    made = []
    try:
        for stem in (logs / BASE, logs / schedule):
            for source in (data_path(stem), index_path(stem)):
                if not (folder / source.name).exists():
                    made.append(folder / source.name)
                    _link_or_copy(source, made[-1])
        made.append(manifest_path(folder, schedule))
        made[-1].write_text(manifest.model_dump_json(exclude_defaults=False), encoding="utf-8")
    except OSError:
        for path in made:
            path.unlink(missing_ok=True)
        raise


def _link_or_copy(source: Path, copy: Path) -> None:
    try:
        os.link(source, copy)
    except OSError:
        shutil.copyfile(source, copy)
