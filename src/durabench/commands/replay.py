"""Rebuilds one crash state of a result file, with the engine that made it.

A result may come from anyone, so nothing in it or in its recordings is ever run.
"""

import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from durabench.engines.table import ENGINES
from durabench.records.errors import BadInputError
from durabench.records.names import quoted
from durabench.records.result_reader import read_result
from durabench.records.result_writer import recordings_of
from durabench.records.schema import Event, Outcome, Record, Trial
from durabench.records.sizes import KIB, format_size
from durabench.records.verdicts import Verdict
from durabench.system.scratch.folders import clear_leftovers, remove_tree, scratch_folder

_BLOCK_BYTES = 4 * KIB
_CHUNK_BYTES = 256 * _BLOCK_BYTES


@dataclass(frozen=True)
class Replay:
    """A rebuilt crash state, described for the user."""

    outcome: Outcome
    operations: list[str]
    #: Each name under the directory, and what it is.
    files: list[tuple[str, str]]
    #: The events of its whole trial, which say what line of the user's code made each call.
    events: list[Event]


def replay(path: Path, state_id: str, keep: Path | None = None) -> Replay:
    records = read_result(path)
    outcome = _find(records, path, state_id)
    if keep and os.path.lexists(keep) and not (keep.is_dir() and not any(keep.iterdir())):
        raise BadInputError(f"{keep} already exists. Give --keep a new or empty directory.")
    engine = ENGINES[outcome.engine]
    parent = Path() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
    clear_leftovers(parent)
    with (
        scratch_folder(parent) as scratch,
        engine.rebuild(outcome, recordings_of(path), scratch) as state,
    ):
        entries = list(_walk(state.directory))
        files = [(str(entry.relative_to(state.directory)), _describe(entry)) for entry in entries]
        if keep:
            _keep(entries, state.directory, keep)
    trials = (record for record in records if isinstance(record, Trial))
    events = next((trial.events for trial in trials if trial.id == outcome.trial), [])
    return Replay(outcome, state.operations, files, events)


def _find(records: list[Record], path: Path, state_id: str) -> Outcome:
    outcomes = [record for record in records if isinstance(record, Outcome)]
    found = next((outcome for outcome in outcomes if outcome.id == state_id.strip()), None)
    if found and found.replay is not None and found.engine in ENGINES:
        return found
    others = [o.id for o in outcomes if o.replay is not None and o.verdict.unsafe]
    way_out = (
        f"Failures that can be replayed include {', '.join(map(quoted, others[:5]))}."
        if others
        else "This file has no failure that can be replayed."
    )
    if found is None:
        raise BadInputError(f"{path} has no state {quoted(state_id)}. {way_out}")
    why = "was not kept" if found.verdict.tested else "never ran"
    if found.verdict is Verdict.INTACT:
        why += ", because only failures are"
    raise BadInputError(f"State {quoted(found.id)} ({found.verdict}) {why}. {way_out}")


def _walk(directory: Path) -> Iterator[Path]:
    """Yield all that is under the directory, parents first, following no link."""
    for parent, folders, files in os.walk(directory):
        folders.sort()
        yield from (Path(parent, name) for name in sorted(folders + files))


def _describe(path: Path) -> str:
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return f"link to {os.readlink(path)}"
        if not stat.S_ISREG(mode):
            return "directory" if stat.S_ISDIR(mode) else "special file"
        size_bytes, zero_bytes = path.stat().st_size, _zero_bytes(path)
    except OSError as error:
        return f"unreadable ({error.strerror})"
    zeros = "all" if zero_bytes == size_bytes else format_size(zero_bytes)
    return f"{size_bytes:,} bytes" + (f", {zeros} zeros" if zero_bytes else "")


def _zero_bytes(path: Path) -> int:
    """Count the bytes in whole blocks of zeros, which is how a write that never arrived reads back."""
    total = 0
    zeros = bytes(_BLOCK_BYTES)
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            blocks = (chunk[at : at + _BLOCK_BYTES] for at in range(0, len(chunk), _BLOCK_BYTES))
            total += sum(len(block) for block in blocks if zeros.startswith(block))
    return total


def _keep(entries: list[Path], directory: Path, keep: Path) -> None:
    existed = keep.exists()
    try:
        keep.mkdir(parents=True, exist_ok=True)
        for entry in entries:
            _copy(entry, keep / entry.relative_to(directory))
    except BaseException as error:
        for made in keep.iterdir() if existed else [keep] if keep.is_dir() else []:
            remove_tree(made)
        if isinstance(error, OSError):
            raise BadInputError(
                f"Cannot copy the state to {keep}: {error.strerror}. Name another place."
            ) from None
        raise


def _copy(source: Path, copy: Path) -> None:
    """Copy one entry, but no owner, set-user-ID bit or device, since a recording may come from anyone."""
    try:
        status = source.lstat()
        if stat.S_ISREG(status.st_mode):
            source.open("rb").close()
    except OSError:
        return  # The listing shows it as unreadable.
    if stat.S_ISLNK(status.st_mode):
        copy.symlink_to(os.readlink(source))
    elif stat.S_ISDIR(status.st_mode):
        copy.mkdir()
    elif stat.S_ISREG(status.st_mode):
        with source.open("rb", buffering=0) as reading, copy.open("xb") as writing:
            while chunk := _readable(reading):
                writing.write(chunk)
        copy.chmod(status.st_mode & 0o755 | 0o600)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _readable(file: BinaryIO) -> bytes:
    """Return the next chunk, or nothing on an error, so that a damaged file is copied as far as it goes."""
    try:
        return file.read(_CHUNK_BYTES)
    except OSError:
        return b""
