"""A series: the numbered checkpoints in one directory, such as ``checkpoint-500``.

The newest is the one with the highest number, as it is for the frameworks themselves. A file's time
would not survive a copy.
"""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path

from durabench.checkpoint import fallback
from durabench.checkpoint.io import trees
from durabench.integrations.common.wholeness import MANIFEST


class Series:
    """Finds the newest whole checkpoint, and deletes old ones.

    ``is_checkpoint`` is for names that could belong to anything, such as a bare number.
    """

    def __init__(
        self,
        directory: Path,
        prefix: str,
        suffix: str = "",
        is_checkpoint: Callable[[Path], bool] = lambda path: True,
    ) -> None:
        self._is_checkpoint = is_checkpoint
        self.directory = directory
        self._name = re.compile(f"{re.escape(prefix)}([0-9]+){re.escape(suffix)}")

    def members(self) -> list[Path]:
        """Return the checkpoints, the newest first."""
        names = filter(self._name.fullmatch, trees.names_in(self.directory))
        paths = filter(self._is_checkpoint, (self.directory / name for name in names))
        return sorted(paths, key=self.number, reverse=True)

    def number(self, member: Path) -> int:
        match = self._name.fullmatch(member.name)
        assert match
        return int(match[1])

    def is_newest(self, path: str | Path) -> bool:
        return any(os.path.realpath(path) == os.path.realpath(new) for new in self.members()[:1])

    def newest_whole(self, check: Callable[[Path], None]) -> Path | None:
        """Return the newest that passes the check, with a warning if it is not the newest of all.

        Return ``None`` only if there is no checkpoint. If all are damaged, raise, since to start
        afresh would throw the run away.
        """
        if not (members := self.members()):
            return None
        troubles: list[str] = []
        if not (found := fallback.first_whole(members, check, troubles)):
            raise fallback.none_whole(self.directory, troubles)
        chosen, _ = found
        _passed_over.update(map(os.path.realpath, members[: members.index(chosen)]))
        fallback.warn_of_fallback(troubles, chosen)
        return chosen

    def rotate(self, published: Path, limit: int | None, best: str | None = None) -> None:
        """Delete the oldest until ``limit`` are left. ``published`` and ``best`` always stay.

        A damaged checkpoint never takes the place of a whole one. One with a higher number than
        ``published`` is not this run's to delete.
        """
        _passed_over.discard(os.path.realpath(published))
        members, newest = self.members(), self.number(published)
        whole = [path for path in members if os.path.realpath(path) not in _passed_over]
        if whole and self.number(whole[0]) > newest:
            warnings.warn(
                f"{whole[0]} is from an earlier run, and a resume would prefer it to what this run "
                "saves. Move it away, or save to another folder.",
                stacklevel=2,
            )
        if limit is None:
            return
        older = [path for path in members if self.number(path) < newest]
        protected = [p for p in older if best and os.path.realpath(p) == os.path.realpath(best)]
        others = [path for path in older if path in whole and path not in protected]
        kept = protected + others[: max(limit - 1 - len(protected), 0)]
        for path in reversed(older):
            if path not in kept:
                _delete(path)


#: The checkpoints that this process has found damaged.
_passed_over: set[str] = set()


def only_prefix(directory: Path, suffix: str = "") -> str:
    """Return what comes before the number in the directory's one series."""
    names = [name for name in trees.names_in(directory) if name.endswith(suffix)]
    names = [name for name in names if not name.startswith(".")]
    pattern = re.compile(f"(.*?)[0-9]+{re.escape(suffix)}")
    prefixes = {match[1] for match in map(pattern.fullmatch, names) if match}
    if len(prefixes) > 1 or (names and not prefixes):
        # To answer "none" here would start the job afresh beside its checkpoints.
        raise ValueError(
            f"{directory} does not hold one series of numbered checkpoints, but "
            f"{', '.join(names[:5])}. Give the prefix that comes before the number."
        )
    return prefixes.pop() if prefixes else ""


def _delete(path: Path) -> None:
    """Delete a checkpoint. The new one is safe by now, so a failure is only worth a warning."""
    try:
        if trees.is_folder(path):
            # While the manifest is there, a half-deleted folder is known to be incomplete.
            for name in trees.names_in(path):
                if name != MANIFEST:
                    trees.delete(path / name)
        trees.delete(path)
    except OSError as error:
        _passed_over.add(os.path.realpath(path))
        warnings.warn(f"The old checkpoint {path} could not be deleted: {error}", stacklevel=3)
