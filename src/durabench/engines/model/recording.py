"""Stores a trace on disk for ``durabench replay``, and reads it back.

A recording is two files: the trace as gzipped JSON, and the data file with the bytes that were written.
It may come from anyone, so reading one checks every name and number in it.
"""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

import xxhash
from pydantic import BaseModel, ConfigDict, Field

from durabench.engines.model.trace import (
    ROOT,
    CallTrace,
    Chmod,
    DirectoryChange,
    Flush,
    Operation,
    Resize,
    Write,
)
from durabench.records.errors import BadInputError
from durabench.records.sizes import MIB

_VERSION = 1
_MOST_TRACE_BYTES = 256 * MIB
_GZIP_LEVEL = 6
_MOST_CAUSE_CHARACTERS = 200
#: One component of a path: not "." or "..", and with no slash.
_FILE_NAME = re.compile(rb"(?!\.\.?\Z)[^/\0]{1,255}")


class _StoredTrace(BaseModel):
    """The JSON document in a trace file."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    format: Literal["durabench-trace"]
    version: Literal[1]
    #: The XXH3-128 of the data file, which is also its name.
    data: str = Field(pattern=r"^[0-9a-f]{32}$")
    trace: CallTrace


def save(trace: CallTrace, data: BinaryIO, folder: Path, name: str) -> None:
    """Store a trace in ``folder`` under ``name``, beside a copy of its data file.

    The data file is named by its hash, so traces that wrote the same bytes share one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    digest = _digest(data)
    if not (folder / f"{digest}.data").exists():
        with _written_atomically(folder / f"{digest}.data") as file:
            file.writelines(_chunks(data))
    recording = _StoredTrace(format="durabench-trace", version=1, data=digest, trace=trace)
    with _written_atomically(folder / name) as file:
        file.write(gzip.compress(recording.model_dump_json().encode(), _GZIP_LEVEL, mtime=0))


@contextmanager
def opened(folder: Path, name: str) -> Iterator[tuple[CallTrace, BinaryIO]]:
    """Yield a stored trace and its open data file. Raises ``BadInputError`` if either is unusable."""
    try:
        recording = _parse(folder / _checked_name(os.fsencode(name)).decode())
        data = _open_regular_file(folder / f"{recording.data}.data")
    except FileNotFoundError as error:
        raise BadInputError(
            f"The recording {error.filename!r} is missing. Keep the recordings beside their "
            "result file, or run the test again."
        ) from None
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise damaged(name, error) from None
    with data:
        try:
            if _digest(data) != recording.data:
                raise ValueError("its data file has changed")
            _check_trace(recording.trace, os.fstat(data.fileno()).st_size)
        except (OSError, ValueError) as error:
            raise damaged(name, error) from None
        yield recording.trace, data


def damaged(name: str, error: Exception) -> BadInputError:
    """Return the error for a recording that cannot be replayed, with its cause on one line."""
    cause = repr(str(error).partition("\n")[0][:_MOST_CAUSE_CHARACTERS])[1:-1]
    return BadInputError(
        f"The recording {name!r} cannot be replayed ({cause}). Run the test again for a new one."
    )


@contextmanager
def _written_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write, which appears at ``path`` only once it is complete."""
    staged = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        with staged.open("wb") as file:
            yield file
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def _chunks(data: BinaryIO) -> Iterator[bytes]:
    """Read a whole file without using its position, which forked processes share."""
    offset_bytes = 0
    while chunk := os.pread(data.fileno(), MIB, offset_bytes):
        offset_bytes += len(chunk)
        yield chunk


def _digest(data: BinaryIO) -> str:
    digest = xxhash.xxh3_128()
    for chunk in _chunks(data):
        digest.update(chunk)
    return digest.hexdigest()


def _open_regular_file(path: Path) -> BinaryIO:
    """Open a file, and refuse a pipe or a device, since reading one might never end."""
    if path.exists() and not path.is_file():
        raise ValueError("it is not a file")
    return path.open("rb")


def _parse(path: Path) -> _StoredTrace:
    with _open_regular_file(path) as file, gzip.open(file) as unpacked:
        text = unpacked.read(_MOST_TRACE_BYTES)
    head = json.loads(text)
    version = head.get("version") if isinstance(head, dict) else None
    if isinstance(version, int) and version > _VERSION:
        raise BadInputError(
            f"The recording {path.name!r} is of version {version}, and this durabench reads up to "
            f"{_VERSION}. Upgrade durabench."
        )
    return _StoredTrace.model_validate_json(text)


def _checked_name(name: bytes) -> bytes:
    if not _FILE_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a file name")
    return name


def _check_trace(trace: CallTrace, data_bytes: int) -> None:
    _check_kind(trace, ROOT, "directory")
    if not 0 < trace.start <= len(trace.steps):
        raise ValueError("it has no starting state")
    for operation in trace.steps:
        _check_operation(trace, operation, data_bytes)


def _check_operation(trace: CallTrace, operation: Operation, data_bytes: int) -> None:
    match operation.change:
        case DirectoryChange(entries):
            for entry in entries:
                _checked_name(entry.name)
                _check_kind(trace, entry.directory, "directory")
                _check_kind(trace, entry.node)
        case Write(node, _, size_bytes, source_bytes):
            _check_kind(trace, node, "file")
            if source_bytes is not None and source_bytes + size_bytes > data_bytes:
                raise ValueError("a write lies outside its data file")
        case Resize(node):
            _check_kind(trace, node, "file")
        case Chmod() | Flush():
            _check_kind(trace, operation.change.node)


def _check_kind(trace: CallTrace, node: int | None, kind: str | None = None) -> None:
    if node is not None and (
        node >= len(trace.nodes) or kind not in (None, trace.nodes[node].kind)
    ):
        raise ValueError(f"node {node} is not a {kind or 'node'}")
