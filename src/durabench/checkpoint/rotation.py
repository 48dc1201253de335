"""Chooses the checkpoints to delete, so that a damaged one is not kept in place of a whole one.

Reading every kept checkpoint at each save would take several times as long as the save. So a
writer trusts what it wrote itself, and reads only two kinds of checkpoint before it deletes any:

- Each suspect. A checkpoint becomes a suspect when any process fails to load it. That process
  leaves an empty file beside it, called a mark, for whichever process next deletes checkpoints.
- Those of earlier writers, newest first, until one is whole. A job that resumed has read these
  already.

A mark is only a reason to look. The failure may have been a passing one, or the checkpoint may have
been saved again since, so a checkpoint is never deleted on the word of a mark.
"""

import enum
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from durabench.checkpoint import fallback
from durabench.checkpoint.errors import DamagedCheckpointError

_MARK = re.compile(r"\.(.+)\.suspect", re.DOTALL)
#: One read can return wrong bytes from a sound file, as on a network mount that is reconnecting.
_READS_TO_PROVE_DAMAGE = 2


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
        self._read_whole: set[str] = set()
        #: Suspects are remembered here too, because a full disk has no room for a mark.
        self._suspects: set[str] = set()

    @contextmanager
    def loading(self, name: str) -> Iterator[None]:
        """Learn from the block, which loads this checkpoint, whether it is whole or a suspect."""
        try:
            yield
        except Exception as error:
            if fallback.is_ruin(error):
                self.suspect(name)
            raise
        self._read_whole.add(name)

    def suspect(self, name: str) -> None:
        self._suspects.add(name)
        # A reader may have no right to write here, and must be able to load all the same.
        with suppress(OSError):
            if (self._directory / name).exists():
                self._mark(name).touch(exist_ok=False)

    def suspects(self) -> set[str]:
        marks = filter(None, map(_MARK.fullmatch, os.listdir(self._directory)))
        return self._suspects | {mark[1] for mark in marks}

    def saved(self, name: str) -> None:
        """Trust the checkpoint that was just saved, and forget those that have been deleted."""
        self._written.add(name)
        with suppress(OSError):
            present = set(os.listdir(self._directory))
            self._written &= present
            self._read_whole &= present
            for suspect in self.suspects():
                if suspect == name or suspect not in present:
                    self._clear(suspect)

    def to_delete(
        self, older: Sequence[str], room: int, verify: Callable[[str], object]
    ) -> list[str]:
        """Return which of ``older``, given newest first, to delete so that ``room`` whole ones stay.

        ``verify`` reads a checkpoint, and raises as a load would. One that cannot be read just now
        is kept, but does not count as whole.
        """
        if len(older) <= room:
            return []
        suspects, unwanted = self.suspects(), []
        inherited_a_whole_one = False
        for name in older:
            if not room:
                unwanted.append(name)
                continue
            trusted = inherited_a_whole_one or name in self._written or name in self._read_whole
            condition = _Condition.WHOLE
            if name in suspects or not trusted:
                condition = self._examine(name, verify, reported=name in suspects)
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
                self._read_whole.add(name)
                self._clear(name)
                return _Condition.WHOLE
        self.suspect(name)
        if not reported:
            warnings.warn(trouble, stacklevel=1)
        return condition

    def _clear(self, name: str) -> None:
        self._suspects.discard(name)
        with suppress(OSError):
            if self._mark(name).exists():
                self._mark(name).unlink()

    def _mark(self, name: str) -> Path:
        return self._directory / f".{name}.suspect"
