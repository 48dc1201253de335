"""Tidy pandas tables of the records, and the same as CSV."""

from typing import Any

import pandas as pd

from durabench.phases import Phase
from durabench.records.results import ResultFile
from durabench.records.schema import Outcome, Timing
from durabench.records.speed.busy_rounds import competitors, shares
from durabench.report.load.results import Results

#: The phases that have a column. The other two are left out because only the durable writer measures them.
_PHASES = tuple(phase for phase in Phase if phase not in (Phase.QUEUE, Phase.SERIALIZE))

_CELL_COLUMNS = ("target", "filesystem", "strategy", "format", "size_bytes")
_TIMING_COLUMNS = (
    *(
        *_CELL_COLUMNS,
        "ranks",
        "round",
        "stall_s",
        "ack_s",
        "durable_s",
        "restore_s",
        "restore_cold",
    ),
    *("extra_memory_bytes", "restore_memory_bytes", "peak_disk_bytes", "io_mode", "sustained_at_s"),
)
_OUTCOME_COLUMNS = (
    *("id", *_CELL_COLUMNS, "fault", "engine", "acked_step", "loaded_step", "verdict", "detail"),
    *("ranks", "point"),
)
_ORIGIN_COLUMNS = ("volatile", "image", "label", "file")
_FORMULA_STARTS = ("=", "+", "-", "@")
_INT64_LIMIT = 2**63


def timings_table(results: Results) -> pd.DataFrame:
    """Return a row for each timed save. Those of a sustained run have ``sustained_at_s``."""
    rows = [
        _fields(file, timing, _TIMING_COLUMNS)
        + [timing.phases_s.get(phase) for phase in _PHASES]
        + [bool(competitors(timing.load)) if shares(timing.load) else None, timing.at_server_s]
        for file in results.sources
        for timing in file.timings
    ]
    phases = [f"{phase}_s" for phase in _PHASES]
    return _frame(rows, [*_TIMING_COLUMNS, *_ORIGIN_COLUMNS, *phases, "busy_host", "at_server_s"])


def outcomes_table(results: Results) -> pd.DataFrame:
    """Return a row for each crash state."""
    rows = [
        [*_fields(file, outcome, _OUTCOME_COLUMNS), _as_utf8(outcome.scenario), outcome.smallest]
        for file in results.sources
        for outcome in file.outcomes
    ]
    return _frame(rows, [*_OUTCOME_COLUMNS, *_ORIGIN_COLUMNS, "scenario", "smallest"])


def _fields(file: ResultFile, record: Timing | Outcome, names: tuple[str, ...]) -> list[Any]:
    target = file.targets[record.target]
    values = [getattr(record, name) for name in names]
    values += [target.volatile, target.image, file.label, file.path.name]
    return [_as_utf8(value) if isinstance(value, str) else value for value in values]


def _as_utf8(text: str) -> str:
    """Return a plain string, with any bytes that are not valid UTF-8 spelt out."""
    return str(text) if text.isascii() else text.encode(errors="backslashreplace").decode()


def _frame(rows: list[list[Any]], columns: list[str]) -> pd.DataFrame:
    """Give each column its type, since pandas would make floats of integers if any were missing."""
    frame = pd.DataFrame(rows, columns=columns, dtype=object)
    integers = {name: "Int64" for name in columns if name.endswith("_bytes")}
    times = {name: "float64" for name in columns if name.endswith("_s")}
    steps = [name for name in columns if name.endswith("_step")]
    # A corrupt checkpoint can claim any step, even one too large for a column of integers.
    if all(abs(step) < _INT64_LIMIT for name in steps for step in frame[name].dropna()):
        integers |= dict.fromkeys(steps, "Int64")
    plain = [name for name in columns if name not in integers and name not in steps]
    frame[plain] = frame[plain].infer_objects()
    return frame.astype(integers | times)


def as_csv(table: pd.DataFrame) -> str:
    text = table.select_dtypes(exclude=["number", "bool"])
    # With CRLF as the line's end, a lone CR in a field gets quoted too.
    return table.assign(**{str(name): text[name].map(_never_a_formula) for name in text}).to_csv(
        index=False, lineterminator="\r\n"
    )


def _never_a_formula(value: Any) -> Any:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    risky = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r", "\n"))
    text = value.replace("\0", "\\x00")
    return f"'{text}" if risky else text
