"""Chooses the checkpoints to delete, so that a damaged one is not kept in place of a whole one.

Reading every kept checkpoint at each save would take several times as long as the save. So a
writer trusts what it wrote or has read, and reads these checkpoints before it deletes any:

- Each suspect. A checkpoint becomes a suspect when any process fails to load it. That process
  leaves an empty file beside it, called a mark, for whichever process next deletes checkpoints.
- Each one with a file that is gone, or whose size or modification time has changed.
- Those of earlier writers, newest first. Once one of them is known to be whole, a save reads only
  a limited number of bytes of the rest, and leaves the others to later saves.

A mark is only a reason to look. The failure may have been a passing one, or the checkpoint may have
been saved again since, so a checkpoint is never deleted on the word of a mark.
"""

import enum
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from durabench.checkpoint import fallback
from durabench.checkpoint.errors import DamagedCheckpointError

_MARK = re.compile(r"\.(.+)\.suspect", re.DOTALL)
#: One read can return wrong bytes from a sound file, as on a network mount that is reconnecting.
_READS_TO_PROVE_DAMAGE = 2
#: A save stalls the job while it reads, and the other ranks wait for it under a time limit.
_SPARE_READ_BYTES = 8 << 30


class _Stamp(NamedTuple):
    """What shows that a file was written to, without reading it."""

    size_bytes: int
    modified_ns: int


class _Condition(enum.Enum):
    """What reading a checkpoint showed."""

    WHOLE = enum.auto()
    DAMAGED = enum.auto()
    #: The read failed for a reason that says nothing about the checkpoint's bytes.
    UNKNOWN = enum.auto()


class Rotation:
    """What one saver knows about the checkpoints in a directory. Each goes by the name of a file."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._written: set[str] = set()
        #: The stamps that each checkpoint's files had when it was written, or was read whole.
        self._whole_at: dict[str, list[_Stamp] | None] = {}
        #: Suspects are remembered here too, because a full disk has no room for a mark.
        self._suspects: set[str] = set()

    @contextmanager
    def loading(self, name: str, files: Sequence[Path]) -> Iterator[None]:
        """Learn from the block, which loads this checkpoint, whether it is whole or a suspect."""
        stamps = _stamps_of(files)
        try:
            yield
        except Exception as error:
            if fallback.is_ruin(error):
                self._suspect(name)
            raise
        self._whole_at[name] = stamps

    def suspects(self) -> set[str]:
        marks = filter(None, map(_MARK.fullmatch, os.listdir(self._directory)))
        return self._suspects | {mark[1] for mark in marks}

    def saved(self, name: str, files: Sequence[Path]) -> None:
        """Trust the checkpoint that was just saved, and forget those that have been deleted."""
        self._written.add(name)
        self._whole_at[name] = _stamps_of(files)
        with suppress(OSError):
            present = set(os.listdir(self._directory))
            self._written &= present
            self._whole_at = {old: at for old, at in self._whole_at.items() if old in present}
            for suspect in self.suspects():
                if suspect == name or suspect not in present:
                    self._clear(suspect)

    def to_delete(
        self, older: Mapping[str, Sequence[Path]], room: int, verify: Callable[[str], object]
    ) -> list[str]:
        """Return which of ``older``, given newest first, to delete so that ``room`` whole ones stay.

        ``older`` gives each checkpoint's files. ``verify`` reads a checkpoint, and raises as a load
        would. One that cannot be read just now is kept, but does not count as whole.
        """
        if len(older) <= room:
            return []
        suspects, unwanted = self.suspects(), []
        inherited_a_whole_one, spare_bytes = False, _SPARE_READ_BYTES
        for name, files in older.items():
            if not room:
                unwanted.append(name)
                continue
            stamps = _stamps_of(files)
            if name in suspects or stamps is None:
                must_read = True
            elif name in self._whole_at:
                must_read = stamps != self._whole_at[name]
            elif inherited_a_whole_one:
                spare_bytes -= sum(stamp.size_bytes for stamp in stamps)
                must_read = spare_bytes >= 0
            else:
                must_read = True
            condition = _Condition.WHOLE
            if must_read:
                condition = self._examine(name, verify, reported=name in suspects)
                if condition is _Condition.WHOLE:
                    self._whole_at[name] = stamps
            if condition is _Condition.DAMAGED:
                unwanted.append(name)
            elif condition is _Condition.WHOLE:
                room -= 1
                inherited_a_whole_one = inherited_a_whole_one or name not in self._written
        return unwanted

    def _examine(self, name: str, verify: Callable[[str], object], reported: bool) -> _Condition:
        """Read the checkpoint. Warn of any trouble, unless a load has ``reported`` it already."""
        for _ in range(_READS_TO_PROVE_DAMAGE):
            try:
                verify(name)
            except (DamagedCheckpointError, FileNotFoundError) as error:
                condition, trouble = _Condition.DAMAGED, f"{error} It will be deleted."
            except Exception as error:
                condition = _Condition.UNKNOWN
                trouble = (
                    f"{self._directory / name} cannot be checked, so it stays for now: {error}"
                )
                break
            else:
                self._clear(name)
                return _Condition.WHOLE
        self._suspect(name)
        if not reported:
            warnings.warn(trouble, stacklevel=1)
        return condition

    def _suspect(self, name: str) -> None:
        self._suspects.add(name)
        # A reader may have no right to write here, and must be able to load all the same.
        with suppress(OSError):
            if (self._directory / name).exists():
                self._mark(name).touch(exist_ok=False)

    def _clear(self, name: str) -> None:
        self._suspects.discard(name)
        with suppress(OSError):
            if self._mark(name).exists():
                self._mark(name).unlink()

    def _mark(self, name: str) -> Path:
        return self._directory / f".{name}.suspect"


def _stamps_of(files: Sequence[Path]) -> list[_Stamp] | None:
    """Return each file's stamp, or ``None`` if a file is gone or cannot be reached."""
    try:
        return [_Stamp(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
    except OSError:
        return None
