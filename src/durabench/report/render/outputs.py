"""Writes a report's files, and refuses to write any of them over a result file."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.records.result_reader import BENCHMARK_SIGNATURE, RESULT_SIGNATURE, SIGNATURE_BYTES
from durabench.report.analysis.goodput import TrainingJob
from durabench.report.load.results import Results
from durabench.report.render.junit import junit_xml
from durabench.report.render.markdown import markdown_page

_CSV_NAMES = ("timings.csv", "outcomes.csv")


def write_reports(
    results: Results,
    job: TrainingJob,
    html: Path | None = None,
    markdown: Path | None = None,
    csv: Path | None = None,
    junit: Path | None = None,
) -> list[Path]:
    """Write each form of the report that has a path, and return the files written.

    pandas and matplotlib are slow to import, so each is imported only for the form that needs it.
    """
    tables = [csv / name for name in _CSV_NAMES] if csv else []
    check_outputs(
        [*filter(None, (html, markdown, junit)), *tables], [file.path for file in results.sources]
    )
    texts: dict[Path, str] = {}
    if html:
        from durabench.report.render.html import html_page

        texts[html] = html_page(results, job)
    if markdown:
        texts[markdown] = markdown_page(results, job)
    if junit:
        texts[junit] = junit_xml(results)
    if tables:
        from durabench.report.render.tables import as_csv, outcomes_table, timings_table

        frames = (timings_table(results), outcomes_table(results))
        texts |= zip(tables, map(as_csv, frames), strict=True)
    write_outputs(texts)
    return list(texts)


def check_outputs(paths: list[Path], inputs: list[Path]) -> None:
    """Refuse paths that cannot or must not be written. Call it first, so a refusal leaves nothing."""
    seen: set[str] = set()
    for path in paths:
        if os.path.isdir(path):
            raise BadInputError(f"Cannot write {path}: it is a directory. Name a file.")
        is_input = os.path.realpath(path) in map(os.path.realpath, inputs)
        if is_input or (os.path.isfile(path) and _looks_like_a_result(path)):
            raise BadInputError(
                f"{path} is a result file, which is never overwritten. Name another."
            )
        if os.path.realpath(path) in seen:
            raise BadInputError(f"{path} is named for two outputs. Give each its own file.")
        seen.add(os.path.realpath(path))
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        writable = os.access(path, os.W_OK) or os.access(folder, os.W_OK | os.X_OK)
        if not (os.path.isdir(folder) and writable):
            raise BadInputError(
                f"Cannot write {path}: {folder} is not a writable directory. Name another place."
            )


def _looks_like_a_result(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(SIGNATURE_BYTES)
        if RESULT_SIGNATURE in start or BENCHMARK_SIGNATURE in start:
            return True
    return path.suffix == ".jsonl"


def write_outputs(texts: Mapping[Path, str]) -> None:
    """Write each text to its path. A new file that cannot be finished is removed."""
    for path, text in texts.items():
        new = not os.path.lexists(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode(errors="backslashreplace"))
        except OSError as error:
            if new and os.path.lexists(path):
                path.unlink()
            raise BadInputError(
                f"Cannot write {path}: {error.strerror}. Name another place."
            ) from None
