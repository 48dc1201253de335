"""Writes a result file: JSON Lines, appended and flushed record by record."""

import fcntl
import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TextIO, TypeVar

from pydantic import JsonValue

from durabench.records.errors import BadInputError
from durabench.records.result_reader import RESULT_SIGNATURE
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


def result_path(command: str, out: str | None) -> Path:
    """Return the result file that ``--out`` names. If it names a directory, that is a new file there."""
    if not out:
        return default_result_path(command)
    if out.endswith(os.sep) or os.path.isdir(out):
        return default_result_path(command, Path(out))
    return Path(out)


def _refusal(path: Path, reason: str | None) -> BadInputError:
    return BadInputError(
        f"Cannot create the result file {path}: {reason}. Name another with --out."
    )


def check_result_path(path: Path) -> None:
    """Refuse a path that could not take a result even after ``set_aside``. This changes nothing."""
    if os.path.lexists(path):
        _check_movable(path)
    if owner := _other_owner(path):
        raise _refusal(path, f"it would share {recordings_of(path).name} with {owner.name}")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise _refusal(path, f"{folder} is not a writable directory")


def _other_owner(path: Path) -> Path | None:
    """Return a result whose name differs only in its suffix, if their common recordings exist."""
    if not os.path.lexists(recordings_of(path)):
        return None
    for other in path.parent.iterdir():
        if other != path and other.stem == path.stem and other.is_file():
            with suppress(OSError), other.open("rb") as file:
                if file.read(len(RESULT_SIGNATURE)) == RESULT_SIGNATURE:
                    return other
    return None


def _check_movable(path: Path) -> None:
    """Refuse anything but a result file whose run has ended, or the empty file of one killed at once."""
    if path.is_symlink() or not path.is_file():
        raise _refusal(path, "it already exists, and is not a plain file")
    try:
        with path.open("rb") as file:
            if file.read(len(RESULT_SIGNATURE)) not in (RESULT_SIGNATURE, b""):
                raise _refusal(path, "it already exists, and is not a result")
            if not _try_lock(file.fileno(), fcntl.LOCK_SH):
                raise _refusal(path, "another run is still writing it")
    except OSError as error:
        raise _refusal(path, f"it already exists, and cannot be read ({error.strerror})") from None


def _try_lock(descriptor: int, kind: int) -> bool:
    """Lock a file, and return false if another process holds it. Some filesystems have no locks."""
    with suppress(OSError):
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def set_aside(path: Path) -> str:
    """Free ``path`` for a new result, and return a line for the user if anything had to move.

    An earlier result becomes ``NAME-old1``, or ``NAME-old2`` if that is taken, and so on. Its
    recordings and its page follow it, so it can still be reported and replayed.
    """
    check_result_path(path)
    if not (os.path.lexists(path) or os.path.lexists(recordings_of(path))):
        return ""
    numbered = (path.with_stem(f"{path.stem}-old{n}") for n in itertools.count(1))
    free = next(p for p in numbered if not any(map(os.path.lexists, _files_of(p))))
    try:
        for old, new in zip(_files_of(path), _files_of(free), strict=True):
            if os.path.lexists(old):
                old.rename(new)
    except OSError as error:
        raise _refusal(path, f"the earlier one cannot be moved ({error.strerror})") from None
    moved = free if free.exists() else recordings_of(free)
    return f"What an earlier run left at {path} is now {moved}."


def _files_of(path: Path) -> list[Path]:
    return [path, recordings_of(path), page_of(path)]


def page_of(result_path: Path) -> Path:
    """Return the usual name of the report that ``run`` writes beside a result file."""
    return result_path.with_suffix(".html")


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
        self.records_written = 0
        #: How long the whole run should take, once it has measured its pace.
        self.estimated_s: float | None = None
        self._started_s = time.monotonic()
        self._file = file
        self._notes: set[Note] = set()
        self._outcome_ids = itertools.count(1)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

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
        self.records_written += 1
        return record


@contextmanager
def result_file(path: Path, run: Run) -> Iterator[ResultWriter]:
    """Create a result file, never over an existing one. On exit, append how the run ended."""
    for taken in filter(os.path.lexists, (path, recordings_of(path))):
        raise _refusal(path, f"{taken} already exists")
    check_result_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        raise _refusal(path, error.strerror) from None
    status: Literal["complete", "interrupted", "failed"] = "failed"
    with file:
        # The lock tells another run with the same --out that this file must not be moved aside.
        _try_lock(file.fileno(), fcntl.LOCK_EX)
        writer = ResultWriter(path, file, run)
        try:
            writer.append(run)
            yield writer
            status = "complete"
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        finally:
            end = End(
                status=status,
                elapsed_s=writer.elapsed_s,
                records_before=writer.records_written,
                estimated_s=writer.estimated_s,
            )
            writer.append(end)
            os.fsync(file.fileno())
