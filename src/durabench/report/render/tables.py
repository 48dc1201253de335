"""Tidy pandas tables of the records, and the same as CSV."""

from typing import Any

import pandas as pd

from durabench.phases import Phase
from durabench.records.results import ResultFile
from durabench.records.schema import Outcome, Timing
from durabench.report.load.results import Results

#: The phases that have a column. The two left out are measured by the durable writer alone.
PHASES = tuple(phase for phase in Phase if phase not in (Phase.QUEUE, Phase.SERIALIZE))

_CELL = ("target", "filesystem", "strategy", "format", "size_bytes")
_TIMING = (
    *(*_CELL, "ranks", "round", "stall_s", "ack_s", "durable_s", "restore_s", "restore_cold"),
    *("extra_memory_bytes", "restore_memory_bytes", "peak_disk_bytes", "io_mode", "sustained_at_s"),
)
_OUTCOME = (
    *("id", *_CELL, "fault", "engine", "acked_step", "loaded_step", "verdict", "detail"),
    *("ranks", "point"),
)
_ORIGIN = ("volatile", "image", "label", "file")
_FORMULA_STARTS = ("=", "+", "-", "@")


def timings_table(results: Results) -> pd.DataFrame:
    """A row for each timed save. Those of a sustained run have ``sustained_at_s``."""
    rows = [
        _fields(source, timing, _TIMING) + [timing.phases_s.get(phase) for phase in PHASES]
        for source in results.sources
        for timing in source.timings
    ]
    return _frame(rows, [*_TIMING, *_ORIGIN, *(f"{phase}_s" for phase in PHASES)])


def outcomes_table(results: Results) -> pd.DataFrame:
    """A row for each crash state."""
    rows = [_fields(s, outcome, _OUTCOME) for s in results.sources for outcome in s.outcomes]
    return _frame(rows, [*_OUTCOME, *_ORIGIN])


def _fields(source: ResultFile, record: Timing | Outcome, names: tuple[str, ...]) -> list[Any]:
    target = source.targets[record.target]
    values = [getattr(record, name) for name in names]
    values += [target.volatile, target.image, source.label, source.path.name]
    return [_valid(value) if isinstance(value, str) else value for value in values]


def _valid(text: str) -> str:
    return str(text) if text.isascii() else text.encode(errors="backslashreplace").decode()


def _frame(rows: list[list[Any]], columns: list[str]) -> pd.DataFrame:
    """Whole numbers stay whole beside missing ones, where pandas would make floats of them."""
    frame = pd.DataFrame(rows, columns=columns, dtype=object)
    whole = {name: "Int64" for name in columns if name.endswith("_bytes")}
    times = {name: "float64" for name in columns if name.endswith("_s")}
    steps = [name for name in columns if name.endswith("_step")]
    if all(abs(step) < 2**63 for name in steps for step in frame[name].dropna()):
        whole |= dict.fromkeys(steps, "Int64")
    plain = [name for name in columns if name not in whole and name not in steps]
    frame[plain] = frame[plain].infer_objects()
    return frame.astype(whole | times)


def as_csv(table: pd.DataFrame) -> str:
    text = table.select_dtypes(exclude=["number", "bool"])
    # With CRLF as the line's end, a lone CR in a field gets quoted too.
    return table.assign(**{str(name): text[name].map(_inert) for name in text}).to_csv(
        index=False, lineterminator="\r\n"
    )


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    risky = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r", "\n"))
    return "'" * risky + value.replace("\0", "\\x00")
