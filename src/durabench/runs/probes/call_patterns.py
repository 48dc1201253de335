"""Compares the calls of a recovery with those of other saves, whatever names their files were given.

Everything is told relative to the *clean* directory, which the loaded step left when it was acknowledged.
A *leftover* is a file of a crash state that the clean directory does not have.
"""

import itertools
import os
import re
import stat
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from durabench.engines.live.attempt import PausedCall
from durabench.records.schema import Action
from durabench.subjects.directory_copy import DirectoryCopy

_DIGITS = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class SeenCall:
    """A call that changes or flushes the directory."""

    action: Action
    paths: tuple[str, ...]
    thread_id: int

    @property
    def changes_files(self) -> bool:
        """A loader may open a file for writing, as a database does, and yet only read it."""
        return self.action not in ("open", "close", "flush")


def seen(paused: PausedCall) -> SeenCall | None:
    """Describe the call, or return ``None`` if it only reads."""
    call = paused.call
    if call.action == "read":
        return None
    return SeenCall(call.action, call.paths, call.notification.thread_id)


def same_calls(first: Sequence[SeenCall], second: Sequence[SeenCall], clean: DirectoryCopy) -> bool:
    """Return whether two saves do the same to the clean directory's files, and to files of their own."""

    def described(calls: Sequence[SeenCall]) -> object:
        if _is_concurrent(calls):
            return {(c.action, *(p in clean.files and p for p in c.paths)) for c in calls}
        numbers: dict[str, int] = {}

        def name(path: str) -> str | int:
            return path if path in clean.files else numbers.setdefault(path, len(numbers))

        # The number of writes in a row depends on the values that are saved.
        named = ((call.action, *map(name, call.paths)) for call in calls)
        return [call for call, _ in itertools.groupby(named)]

    return described(first) == described(second)


def differences(state: DirectoryCopy, clean: DirectoryCopy) -> set[str]:
    """Return the clean directory's paths that the state lacks, has changed, or has given another name.

    If there are none, the state differs only by leftovers which are no part of any checkpoint.
    """
    changed = {path for path, file in clean.files.items() if state.files.get(path) != file}
    leftovers = [file for path, file in state.files.items() if path not in clean.files]
    inodes = {file.inode for file in leftovers}
    targets = {os.path.basename(os.fsdecode(f.data)) for f in leftovers if stat.S_ISLNK(f.mode)}
    return changed | {
        path
        for path, file in state.files.items()
        if path in clean.files and (file.inode in inodes or os.path.basename(path) in targets)
    }


@dataclass(frozen=True)
class RecoveryKind:
    """What a recovery does to each kind of file."""

    #: All but its removal of leftovers.
    work: Hashable
    removals: frozenset[Hashable] = frozenset()

    def covers(self, other: "RecoveryKind") -> bool:
        """Whether it does all that the other does, and at most removes more leftovers."""
        return self.work == other.work and self.removals >= other.removals


class Likeness:
    """Tells the kind of a recovery, and of a file's name."""

    def __init__(self, saves: Sequence[tuple[Sequence[SeenCall], DirectoryCopy]]) -> None:
        """``saves`` are the calls of ordinary saves, each with the directory that it started from."""
        made: Counter[str] = Counter()
        for calls, before in saves:
            paths = {path for call in calls for path in call.paths}
            made.update(_stems(paths) - _stems(paths & before.files.keys()))
        # A name is taken to be random unless several saves make it, or it outlasts their rotation.
        lasting = [_stems(before.files) for _, before in [*saves[1:2], *saves[-1:]]]
        self._regular = {stem for stem, count in made.items() if count > 1}
        self._regular |= set.intersection(*lasting) if lasting else set()

    def pattern(self, path: str) -> tuple[str, ...]:
        """Return the parts of a path, with ``#`` for each number and ``*`` for a random name."""
        stems = (_DIGITS.sub("#", part) for part in PurePath(path).parts)
        return tuple(stem if stem in self._regular else "*" for stem in stems)

    def kind_of(
        self,
        calls: Sequence[SeenCall],
        state: DirectoryCopy,
        clean: DirectoryCopy,
        earlier: DirectoryCopy | None,
    ) -> RecoveryKind:
        """``earlier`` is the clean directory of the step before, which tells old files from new."""
        changed = differences(state, clean)

        def kind(path: str) -> tuple[str, ...]:
            if path not in clean.files:
                role = "other"
            elif earlier and earlier.files.get(path) == clean.files[path]:
                role = "older"
            else:
                role = "newest"
            if path in changed:
                role += " changed" if path in state.files else " missing"
            return role, *self.pattern(path)

        kinds = dict.fromkeys((call.action, *map(kind, call.paths)) for call in calls)
        # Where a file of the checkpoint is damaged or missing, a leftover may be standing in for it.
        removals = {k for k in kinds if k[0] == "delete" and k[1][0] == "other" and not changed}
        rest = [k for k in kinds if k not in removals]
        steps = frozenset(rest) if _is_concurrent(calls) else tuple(rest)
        return RecoveryKind((steps, frozenset(map(kind, changed))), frozenset(removals))


def _stems(paths: Iterable[str]) -> set[str]:
    return {_DIGITS.sub("#", part) for path in paths for part in PurePath(path).parts}


def _is_concurrent(calls: Sequence[SeenCall]) -> bool:
    """The calls of several threads or ranks come in another order in each run."""
    return len({call.thread_id for call in calls}) > 1
