"""Reads a result file, or the records that the benchmarks leave in pytest-benchmark's JSON.

A file may come from anywhere, so its size and nesting are limited, and every record is validated. A
damaged file is refused as a whole, because the damaged line might be the one crash state that failed.
"""

import codecs
import json
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from durabench.records.errors import BadInputError
from durabench.records.names import quoted
from durabench.records.schema import FORMAT_NAME, FORMAT_VERSION, End, Record, Run, Target
from durabench.records.sizes import MIB, format_size

MAX_FILE_BYTES = 256 * MIB
MAX_LINE_BYTES = 32 * MIB
MAX_NESTING = 32
#: A file shows what it is within this many bytes of its start.
SIGNATURE_BYTES = 100
#: What begins a result file, and what stands near the start of pytest-benchmark's JSON.
RESULT_SIGNATURE, BENCHMARK_SIGNATURE = b'{"kind": "run"', b'"machine_info"'
_SHOWN_VERSION_DIGITS = 20

_RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])
_NOT_A_RESULT = (
    "it is not a durabench result. Give a .jsonl file that durabench wrote, "
    "or the --benchmark-json file of its benchmarks."
)
_COPY_AGAIN = "Copy the file again from where it was made, or repeat the run."
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep, which is the limit. {_COPY_AGAIN}"


class _UnreadableResultError(Exception):
    """A file cannot be read. The message gives the reason and the way out, but not the file's name."""


def read_result(path: Path) -> list[Record]:
    """Return the records in order, starting with the ``Run``. A run that was cut short has no ``End``."""
    try:
        data = _contents(Path(path))
        first = _json_or_none(data[:MAX_LINE_BYTES].partition(b"\n")[0])
        if isinstance(first, dict) and first.get("format") == FORMAT_NAME:
            return _as_one_run(list(_records_by_line(data)))
        if data.startswith(RESULT_SIGNATURE) and first is None:
            raise _UnreadableResultError(f"its first line is torn. {_COPY_AGAIN}")
        return _as_one_run(_benchmark_records(data))
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except _UnreadableResultError as error:
        raise BadInputError(f"Cannot read {path}: {error}") from None


def _contents(path: Path) -> bytes:
    facts = path.stat()
    # Reading a pipe or a device might never end.
    if not stat.S_ISREG(facts.st_mode):
        what = "a directory" if stat.S_ISDIR(facts.st_mode) else "not a regular file"
        raise _UnreadableResultError(f"it is {what}. Name a result file, which ends in .jsonl.")
    if facts.st_size > MAX_FILE_BYTES:
        raise _UnreadableResultError(
            f"it holds {format_size(facts.st_size)}, and the limit for a result file is "
            f"{format_size(MAX_FILE_BYTES)}. Check the path, or split the run in several."
        )
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip()
    if not data:
        raise _UnreadableResultError(f"it is empty. {_COPY_AGAIN}")
    return data


def _json_or_none(text: bytes, where: str = "it") -> Any:
    """Parse JSON, or return ``None`` if it is not valid. ``where`` names the text in an error."""
    try:
        value = json.loads(text.decode())
    except RecursionError:
        raise _UnreadableResultError(f"{where} {_TOO_DEEP}") from None
    except ValueError:
        return None
    # Counting brackets is much quicker than walking the value, and rules out most lines.
    if text.count(b"{") + text.count(b"[") > MAX_NESTING and _too_deep(value):
        raise _UnreadableResultError(f"{where} {_TOO_DEEP}")
    return value


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def _records_by_line(data: bytes) -> Iterator[Record]:
    start, number = 0, 0
    while start < len(data):
        end = data.find(b"\n", start)
        line = data[start:] if end < 0 else data[start:end]
        start, number = start + len(line) + 1, number + 1
        if len(line) > MAX_LINE_BYTES:
            limit = format_size(MAX_LINE_BYTES)
            raise _UnreadableResultError(
                f"line {number} is longer than the limit of {limit}. {_COPY_AGAIN}"
            )
        if not line.strip():
            continue
        fields = _json_or_none(line, f"line {number}")
        if fields is not None:
            yield _record(fields, f"line {number}")
        elif end >= 0:
            # Only the last line can be cut short by an interruption. Skipping any other might skip
            # the one state that failed.
            raise _UnreadableResultError(
                f"line {number} is torn: it is not whole JSON. {_COPY_AGAIN}"
            )


def _record(fields: Any, where: str) -> Record:
    # The version is checked first, because a later version may have changed any other field.
    if isinstance(fields, dict) and fields.get("format") == FORMAT_NAME and "version" in fields:
        version = fields["version"]
        if isinstance(version, int) and version > FORMAT_VERSION:
            shown = str(version)[:_SHOWN_VERSION_DIGITS]
            raise _UnreadableResultError(
                f"it has format version {shown}, which is newer than this durabench "
                f"reads ({FORMAT_VERSION}). Upgrade durabench."
            )
        if version not in range(1, FORMAT_VERSION + 1):
            raise _UnreadableResultError(
                f"{quoted(str(version))} is not a format version. {_COPY_AGAIN}"
            )
    try:
        return _RECORD.validate_python(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "kind"
        raise _UnreadableResultError(
            f"{where} is damaged at {quoted(field)}: {quoted(problem['msg'])}. {_COPY_AGAIN}"
        ) from None


def _as_one_run(records: list[Record]) -> list[Record]:
    if not records or not isinstance(records[0], Run):
        raise _UnreadableResultError(_NOT_A_RESULT)
    if any(isinstance(record, Run) for record in records[1:]) or any(
        isinstance(record, End) for record in records[:-1]
    ):
        raise _UnreadableResultError(
            "it holds several runs joined together. Name each file by itself."
        )
    return records


def _benchmark_records(data: bytes) -> list[Record]:
    """Gather the records of all the benchmarks in pytest-benchmark's JSON into one run."""
    document = _json_or_none(data) if data.startswith((b"{", b"[")) else None
    if document is None and BENCHMARK_SIGNATURE in data[:SIGNATURE_BYTES]:
        raise _UnreadableResultError(f"it is pytest-benchmark's JSON, but torn. {_COPY_AGAIN}")
    if not (isinstance(document, dict) and isinstance(document.get("benchmarks"), list)):
        raise _UnreadableResultError(_NOT_A_RESULT)
    # This is a copy of the result file. The first release kept records only in each benchmark.
    if isinstance(whole := document.get(FORMAT_NAME), list):
        return [_record(fields, f"record {n}") for n, fields in enumerate(whole, start=1)]
    runs: list[Record] = []
    targets: dict[str, Record] = {}
    others: list[Record] = []
    for number, benchmark in enumerate(document["benchmarks"], start=1):
        for fields in _extra_records(benchmark, number):
            record = _record(fields, f"benchmark {number}")
            if isinstance(record, Run):
                runs.append(record)
            elif isinstance(record, Target):
                targets.setdefault(record.name, record)
            elif not isinstance(record, End):
                others.append(record)
    if not runs:
        raise _UnreadableResultError(
            f"none of its benchmarks holds durabench's records, so {_NOT_A_RESULT}"
        )
    # pytest-benchmark writes its file only once the benchmarks have ended, so the run is complete.
    return [runs[0], *targets.values(), *others, End(status="complete", elapsed_s=0)]


def _extra_records(benchmark: Any, number: int) -> list[Any]:
    extra = benchmark.get("extra_info") if isinstance(benchmark, dict) else None
    records = extra.get(FORMAT_NAME, []) if isinstance(extra, dict) else []
    if not isinstance(records, list):
        raise _UnreadableResultError(
            f"benchmark {number} is damaged: it has no list of records. {_COPY_AGAIN}"
        )
    return records
