"""Keeps a failing state whole, because a live fault cannot be made the same way twice.

A recording is a zip of the directory. One is kept for each verdict of a search, for small banks only.
"""

import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import JsonValue

from durabench.engines.live.attempt import Attempt
from durabench.records.errors import BadInputError
from durabench.records.schema import Outcome
from durabench.records.sizes import MIB
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.subjects.subject import Judgement, Rebuilt, Search
from durabench.system.linux.cache import disk_usage_bytes

_VERSION = 1
_MAX_BYTES = 256 * MIB
_FILES, _OPERATIONS = "files", "operations.txt"


class Keeper:
    def __init__(self, search: Search) -> None:
        self._search = search
        self._kept: set[Verdict] = set()
        self._archive: bytes | None = None

    def look(self, run: Attempt) -> None:
        """Call it before the judge, whose next save changes the directory."""
        self._archive = None
        if self._search.recordings and disk_usage_bytes(run.directory) <= _MAX_BYTES:
            self._archive = _archived(run)

    def outcome(self, fault: Fault, judgement: Judgement, point: str, position: int) -> Outcome:
        """Of the state last looked at, which is kept if it is the first to fail in this way."""
        return self._search.outcome(
            fault,
            EngineName.LIVE,
            judgement,
            point=point,
            trial=self._search.name,
            position=position,
            replay=self._keep(judgement.verdict),
        )

    def _keep(self, verdict: Verdict) -> dict[str, JsonValue] | None:
        recordings = self._search.recordings
        if not (recordings and self._archive and verdict.unsafe) or verdict in self._kept:
            return None
        self._kept.add(verdict)
        name = f"{self._search.name}-{verdict}.zip"
        recordings.mkdir(parents=True, exist_ok=True)
        (recordings / name).write_bytes(self._archive)
        return {"version": _VERSION, "recording": name}


def _archived(run: Attempt) -> bytes | None:
    lines = [*map(str, run.passed), f"fault: {run.point}"]
    buffer = io.BytesIO()
    try:
        with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
            for path in sorted(run.directory.rglob("*")):
                name = path.relative_to(run.directory)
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
