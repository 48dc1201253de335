"""Chooses the file that Lightning's ``ckpt_path="last"`` resumes from."""

import re
from collections.abc import Iterable
from pathlib import Path

from durabench.checkpoint import fallback
from durabench.checkpoint.io import trees
from durabench.integrations.common import wholeness

_FIELD = re.compile(r"\{([^:}]*)[^}]*\}")
_VERSION = r"(?:-v[0-9]+)?"


def name_pattern(template: str, equals: str | None, extension: str) -> re.Pattern[str]:
    """Return what the names from this template match. ``equals`` follows a field's inserted name."""
    texts, fields = (_FIELD.split(template)[start::2] for start in (0, 1))
    values = [re.escape(field + equals if equals else "") + ".+" for field in fields]
    parts = (re.escape(text) + value for text, value in zip(texts, [*values, ""], strict=True))
    return re.compile("".join(parts) + _VERSION + re.escape(extension))


def newest_whole(directory: Path, last: re.Pattern[str], steps: re.Pattern[str]) -> Path | None:
    """Return the newest whole ``last.ckpt``, or a step's own file if that is newer than any whole one.

    The directory is listed here because Lightning would take an I/O error for an empty one.
    """
    names = trees.names_in(directory)
    lasts = _newest_first(directory / name for name in names if last.fullmatch(name))
    others = [directory / name for name in names if steps.fullmatch(name)]
    candidates = [*lasts[:1], *_newest_first({*lasts[1:], *others}.difference(lasts[:1]))]
    if not candidates:
        return None
    troubles: list[str] = []
    if not (found := fallback.first_whole(candidates, wholeness.check_torch_file, troubles)):
        raise fallback.none_whole(directory, troubles)
    fallback.warn_of_fallback(troubles, found[0])
    return found[0]


def _newest_first(paths: Iterable[Path]) -> list[Path]:
    """Sort by the time of writing, as Lightning does. The numbers in the names settle a tie."""

    def age(path: Path) -> tuple[int, list[int]]:
        return path.lstat().st_mtime_ns, list(map(int, re.findall("[0-9]+", path.name)))

    return sorted(paths, key=age, reverse=True)
