"""Keeps a live crash state as a zip of its directory, because no live fault strikes the same way twice."""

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
#: The files wait in memory for the verdict, so a larger directory is not kept.
_MAX_BYTES = 256 * MIB
_FILES, _OPERATIONS = "files", "operations.txt"


def captured(run: Attempt) -> Keep | None:
    """Copy the directory now, before the judge's next save changes it, and return how to store it."""
    return captured_at(run.directory, run.passed, run.point)


def captured_at(directory: Path, calls: list[PausedCall], point: str) -> Keep | None:
    """Do the same for a directory that holds what was left after these calls.

    Few states are kept, so the files are only read now. The zip is made if it is asked for.
    """
    if disk_usage_bytes(directory) > _MAX_BYTES:
        return None
    try:
        entries, links = _read(directory)
    except OSError:
        return None  # The verdict stands without a replay.

    def keep(folder: Path, search_name: str) -> dict[str, JsonValue] | None:
        path = unused_path(folder / f"{search_name}-live.zip")
        operations = "\n".join([*map(str, calls), f"fault: {point}", *links])
        try:
            with zipfile.ZipFile(path, "w") as archive:
                for entry, data in entries:
                    archive.writestr(entry, data)
                archive.writestr(_OPERATIONS, operations.encode(errors="backslashreplace"))
        except (OSError, UnicodeError) as error:
            # The space that it took may be what the result file needs.
            path.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise
            return None
        return {"version": _VERSION, "recording": path.name}

    return keep


def _read(directory: Path) -> tuple[list[tuple[zipfile.ZipInfo, bytes]], list[str]]:
    """Return each file and folder with its bytes, and a line about each symbolic link."""
    entries, links = [], []
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory)
        if path.is_symlink():
            target = os.path.relpath(path.resolve(), path.parent)
            links.append(f"left a symbolic link, not rebuilt here: {name} -> {target}")
        elif path.is_dir() or path.is_file():
            entry = zipfile.ZipInfo.from_file(path, f"{_FILES}/{name}", strict_timestamps=False)
            entries.append((entry, b"" if entry.is_dir() else path.read_bytes()))
    return entries, links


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
