"""Keeps a live crash state as a zip of its directory, because no live fault strikes the same way twice."""

import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import JsonValue

from durabench.engines.engine import Rebuilt
from durabench.engines.live.attempt import Attempt, PausedCall
from durabench.records.errors import BadInputError
from durabench.records.result_writer import unused_path
from durabench.records.schema import Outcome
from durabench.records.sizes import MIB
from durabench.subjects.judge import Keep
from durabench.system.linux.cache import disk_usage_bytes

_VERSION = 1
#: The zip waits in memory for the verdict, so a larger directory is not kept.
_MAX_BYTES = 256 * MIB
_FILES, _OPERATIONS = "files", "operations.txt"


def captured(run: Attempt) -> Keep | None:
    """Copy the directory now, before the judge's next save changes it, and return how to store it."""
    return captured_at(run.directory, run.passed, run.point)


def captured_at(directory: Path, calls: list[PausedCall], point: str) -> Keep | None:
    """Do the same for a directory that holds what was left after these calls."""
    fits = disk_usage_bytes(directory) <= _MAX_BYTES
    archive = _archived(directory, [*map(str, calls), f"fault: {point}"]) if fits else None
    if archive is None:
        return None

    def keep(folder: Path, search_name: str) -> dict[str, JsonValue]:
        path = unused_path(folder / f"{search_name}-live.zip")
        try:
            path.write_bytes(archive)
        except OSError:
            # The space that it took may be what the result file needs.
            path.unlink(missing_ok=True)
            raise
        return {"version": _VERSION, "recording": path.name}

    return keep


def _archived(directory: Path, lines: list[str]) -> bytes | None:
    buffer = io.BytesIO()
    try:
        with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
            for path in sorted(directory.rglob("*")):
                name = path.relative_to(directory)
                if path.is_symlink():
                    target = os.path.relpath(path.resolve(), path.parent)
                    lines.append(f"left a symbolic link, not rebuilt here: {name} -> {target}")
                elif path.is_dir() or path.is_file():
                    archive.write(path, f"{_FILES}/{name}")
            archive.writestr(_OPERATIONS, "\n".join(lines).encode(errors="backslashreplace"))
    except (OSError, UnicodeError):
        return None  # The verdict stands without a replay.
    return buffer.getvalue()


@contextmanager
def rebuilt(outcome: Outcome, recordings: Path, scratch: Path) -> Iterator[Rebuilt]:
    """Unpack a kept state into ``scratch``."""
    replay = outcome.replay or {}
    path = recordings / Path(str(replay.get("recording"))).name
    if replay.get("version") != _VERSION:
        raise BadInputError(
            f"State {outcome.id} was kept by a newer durabench. Upgrade to replay it."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise zipfile.BadZipFile("it is compressed, and ours never are")
            archive.extractall(scratch)
        operations = (scratch / _OPERATIONS).read_text(encoding="utf-8").splitlines()
    except (OSError, UnicodeError, zipfile.BadZipFile) as error:
        raise BadInputError(
            f"Cannot read the recording {path}: {error}. Keep that folder beside the result file, "
            "or run the test again."
        ) from None
    (scratch / _FILES).mkdir(exist_ok=True)
    yield Rebuilt(scratch / _FILES, operations)
