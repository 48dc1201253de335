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
    """Return ``path`` if it does not exist, or else the first free one of ``name-2``, ``name-3``..."""
    numbered = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(p for p in itertools.chain([path], numbered) if not os.path.lexists(p))


def default_result_path(command: str, directory: Path = Path("results")) -> Path:
    """Return a new name. It holds the process id, as another run may start in the same second."""
    return unused_path(directory / f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}.jsonl")


def _refusal(path: Path, reason: str | None) -> BadInputError:
    return BadInputError(
        f"Cannot create the result file {path}: {reason}. Name another with --out."
    )


def check_result_path(path: Path) -> None:
    """Refuse a path at which ``result_file`` could not create a result. This makes nothing."""
    if os.path.lexists(path):
        raise _refusal(path, "it already exists")
    if os.path.lexists(recordings_of(path)):
        raise _refusal(path, f"{recordings_of(path)} already exists")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise _refusal(path, f"{folder} is not a writable directory")


def recordings_of(result_path: Path) -> Path:
    """Return the folder beside a result file in which engines keep what a replay needs."""
    return result_path.with_name(f"{result_path.stem}.recordings")


def _as_utf8(value: JsonValue) -> JsonValue:
    """Spell out bytes that are not valid UTF-8, which a file name may hold but JSON may not."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, list):
        return [_as_utf8(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_utf8(item) for key, item in value.items()}
    return value


class ResultWriter:
    """An open result file, to which a run appends its records."""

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
        self._file.write(json.dumps(_as_utf8(fields), ensure_ascii=False) + "\n")
        # A record is not fsynced, because that would commit the journal of the filesystem being timed.
        self._file.flush()
        return record


@contextmanager
def result_file(path: Path, run: Run) -> Iterator[ResultWriter]:
    """Create a result file, never over an existing one. On exit, append how the run ended."""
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
