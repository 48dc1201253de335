"""Writes a result file: JSON Lines, appended and flushed record by record."""

import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TextIO, TypeVar

from pydantic import JsonValue

from durabench.records.errors import BadInputError
from durabench.records.schema import End, Note, Outcome, Record, Run

_R = TypeVar("_R", bound=Record)


def now() -> str:
    """Return the time, in the form of ``Run.started_at``."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def unused_path(path: Path) -> Path:
    """``path`` itself, or else the first of its numbered siblings that does not exist."""
    numbered = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(p for p in itertools.chain([path], numbered) if not os.path.lexists(p))


def default_result_path(command: str, directory: Path = Path("results")) -> Path:
    """A name that no earlier result has, nor a run that starts in the same second."""
    return unused_path(directory / f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}.jsonl")


def _refusal(path: Path, reason: str | None) -> BadInputError:
    return BadInputError(
        f"Cannot create the result file {path}: {reason}. Name another with --out."
    )


def check_result_path(path: Path) -> None:
    """Refuses, without making anything, a path that ``result_file`` would."""
    for taken in (path, recordings_of(path)) if path.name else (path,):
        if os.path.lexists(taken):
            raise _refusal(path, f"{'it' if taken == path else taken} already exists")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise _refusal(path, f"{folder} is not a writable directory")


def recordings_of(result_path: Path) -> Path:
    """The folder beside a result file in which engines keep what a replay needs."""
    return result_path.with_name(f"{result_path.stem}.recordings")


def _printable(value: JsonValue) -> JsonValue:
    """File names need not be valid UTF-8, but JSON must be."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, list):
        return [_printable(item) for item in value]
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    return value


class ResultWriter:
    """An open result file."""

    def __init__(self, path: Path, file: TextIO, run: Run) -> None:
        self.path = path
        self.run = run
        self._file = file
        self._notes: set[Note] = set()
        self._outcome_ids = itertools.count(1)

    def append(self, record: _R) -> _R:
        """Store the record, and return it as stored: an outcome gets its id here.

        A note that is already in the file is not stored again.
        """
        if isinstance(record, Note):
            if record in self._notes:
                return record
            self._notes.add(record)
        if isinstance(record, Outcome):
            record = record.model_copy(update={"id": str(next(self._outcome_ids))})
        fields = {"kind": record.kind} | record.model_dump()
        self._file.write(json.dumps(_printable(fields), ensure_ascii=False) + "\n")
        # No fsync for each record: it would commit the journal of the filesystem being timed.
        self._file.flush()
        return record


@contextmanager
def result_file(path: Path, run: Run) -> Iterator[ResultWriter]:
    """A new file, which ends in a record of how the run ended. Never overwrites."""
    check_result_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        raise _refusal(path, error.strerror) from None
    started_s = time.monotonic()
    status: Literal["complete", "interrupted", "failed"] = "failed"
    with file:
        writer = ResultWriter(path, file, run)
        try:
            writer.append(run)
            yield writer
            status = "complete"
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        finally:
            writer.append(End(status=status, elapsed_s=time.monotonic() - started_s))
            os.fsync(file.fileno())
