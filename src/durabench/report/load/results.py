"""Reads the result files that a report is about."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.records.results import ResultFile
from durabench.records.safety import Safety, assess
from durabench.records.schema import Target
from durabench.report.load.merging import with_merged_targets
from durabench.report.load.target_names import find_target
from durabench.report.wording import counted


@dataclass(frozen=True, eq=False)
class Results:
    """One or more result files, in all of which a target's name means the same storage."""

    sources: list[ResultFile]

    @cached_property
    def safety(self) -> Safety:
        return assess(self.sources)

    @property
    def targets(self) -> dict[str, Target]:
        return self.safety.targets

    def files_that_timed(self, targets: Collection[str]) -> list[ResultFile]:
        return [file for file in self.sources if any(t.target in targets for t in file.timings)]


def load_results(
    paths: Iterable[str | os.PathLike[str]], labels: Sequence[str] | None = None
) -> Results:
    """Read and merge the files. Each of ``labels`` is the user's name for one file's storage."""
    named = [Path(path) for path in paths]
    if not named:
        raise BadInputError("No result file was named. Make one with `durabench run`.")
    if labels and len(labels) != len(named):
        raise BadInputError(
            f"Got {counted(len(labels), 'label')} for {counted(len(named), 'file')}. "
            "Give one --label for each file, in the same order, or none."
        )
    # A file named twice would count each round twice, and make its times look surer than they are.
    files: dict[str, ResultFile] = {}
    for path, label in zip(named, labels or [""] * len(named), strict=True):
        if os.path.realpath(path) not in files:
            files[os.path.realpath(path)] = ResultFile.read(path, label.strip())
    return Results(with_merged_targets(list(files.values())))


def with_targets(results: Results, names: Iterable[str]) -> Results:
    """Narrow a single file's results to some of its targets."""
    (file,) = results.sources
    return Results([file.with_targets({name: name for name in names})])


def with_one_target(results: Results, typed_name: str) -> Results:
    """Narrow a single file's results to the target that the user means by ``typed_name``."""
    (file,) = results.sources
    return with_targets(results, [find_target(file, typed_name)])
