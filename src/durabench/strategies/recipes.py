"""The ways in which people save by hand. The order is write, fsync, rename, dirsync, delete."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from durabench.checkpoint.files import flush_directory, flush_file
from durabench.phases import Phase, timed
from durabench.snippets.recipes import Placement, Recipe
from durabench.strategies.background import InBackground
from durabench.strategies.contract import Layout, RankSupport, State, Strategy, StrategySpec
from durabench.strategies.formats import Format, load_format

_KEPT = 2
_STEP = re.compile(r"step-([0-9]+)\.")


class RecipeSaver:
    io_mode = "buffered"

    def __init__(self, directory: Path, recipe: Recipe, file_format: Format) -> None:
        self.phases_s: dict[str, float] = {}
        self._directory = directory
        self._recipe = recipe
        self._format = file_format

    def save(self, state: State, step: int) -> None:
        self.phases_s = {}
        final = self._path(step)
        staged = final.with_suffix(".tmp") if self._recipe.placement == "rename" else final
        marked = self._recipe.placement == "marker"
        if marked and _marker(final).exists():
            # Left by an earlier life of this step, it would vouch for a half-written file.
            with timed(self.phases_s, Phase.DELETE):
                _marker(final).unlink()
            self._flush_directory()
        self._write(staged, lambda file: self._format.write(state, file))
        if staged != final:
            with timed(self.phases_s, Phase.RENAME):
                os.replace(staged, final)
        # The new name belongs to the directory, so flushing the file cannot keep it.
        self._flush_directory()
        if marked:
            self._write(_marker(final), lambda file: None)
            self._flush_directory()
        if self._recipe.numbered:
            with timed(self.phases_s, Phase.DELETE):
                self._delete_old(step)

    def load(self) -> State | None:
        """The newest file that loads. If there are files and none does, the newest one's error."""
        errors = []
        for path in self._candidates():
            try:
                return self._format.read(path)
            except Exception as error:
                # Its frames would keep a half-loaded bank alive during the next attempt.
                errors.append(error.with_traceback(None))
        if errors:
            raise errors[0]
        return None

    def _path(self, step: int) -> Path:
        stem = f"step-{step:06d}" if self._recipe.numbered else "checkpoint"
        return self._directory / f"{stem}{self._format.SUFFIX}"

    def _steps(self) -> list[int]:
        """Newest first."""
        matches = map(_STEP.match, os.listdir(self._directory))
        return sorted({int(match[1]) for match in matches if match}, reverse=True)

    def _candidates(self) -> list[Path]:
        paths = map(self._path, self._steps() if self._recipe.numbered else [0])
        marked = self._recipe.placement == "marker"
        return [path for path in paths if path.exists() and (not marked or _marker(path).exists())]

    def _delete_old(self, step: int) -> None:
        for old in [other for other in self._steps() if other <= step][_KEPT:]:
            if self._recipe.placement == "marker":
                _marker(self._path(old)).unlink(missing_ok=True)
            self._path(old).unlink(missing_ok=True)

    def _write(self, path: Path, contents: Callable[[BinaryIO], None]) -> None:
        with timed(self.phases_s, Phase.WRITE), path.open("wb") as file:
            contents(file)
            file.flush()
            if self._recipe.fsync:
                with timed(self.phases_s, Phase.FILE_FLUSH):
                    flush_file(file.fileno())

    def _flush_directory(self) -> None:
        if self._recipe.dirsync:
            with timed(self.phases_s, Phase.DIRECTORY_FLUSH):
                flush_directory(self._directory)


def _marker(path: Path) -> Path:
    return path.with_suffix(".done")


def recipe_spec(recipe: Recipe, format_name: str) -> StrategySpec:
    file_format = load_format(format_name)

    def build(directory: Path, layout: Layout) -> Strategy:
        saver = RecipeSaver(directory, recipe, file_format)
        return InBackground(saver) if recipe.background else saver

    calls = {
        "rename": recipe.placement == "rename",
        "fsync": recipe.fsync,
        "dirsync": recipe.dirsync,
    }
    hides_unfinished_files = recipe.placement in (Placement.RENAME, Placement.MARKER)
    blocking = replace(recipe, background=False)
    return StrategySpec(
        str(recipe),
        format_name,
        build,
        keeps=_KEPT if recipe.numbered else 1,
        in_place=recipe.placement == "overwrite",
        copies=int(recipe.background),
        needs=frozenset(call for call, needed in calls.items() if needed),
        check=file_format.check,
        stateless=True,
        rank_support=RankSupport.SHARDED,
        blocking=recipe_spec(blocking, format_name) if recipe.background else None,
        proven=hides_unfinished_files and recipe.fsync and recipe.dirsync,
        exposes_unfinished_files=recipe.placement is Placement.NEW_FILE,
        loader_verifies=file_format.LOADER_VERIFIES,
    )
