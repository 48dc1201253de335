"""Chooses the file that Lightning's ``ckpt_path="last"`` resumes from."""

import math
import pickletools
import re
from pathlib import Path

from durabench.checkpoint import fallback
from durabench.checkpoint.io import trees
from durabench.checkpoint.reader import read_record
from durabench.integrations.common import wholeness

_FIELD = re.compile(r"\{([^:}]*)[^}]*\}")
_VERSION = r"(?:-v[0-9]+)?"


def files_named(directory: Path, template: str, equals: str | None, extension: str) -> list[Path]:
    """Return the files that this template may have named. ``equals`` follows an inserted field name.

    The directory is listed here because Lightning would take an I/O error for an empty one.
    """
    texts, fields = (_FIELD.split(template)[start::2] for start in (0, 1))
    values = [re.escape(field + equals if equals else "") + "[^/]+" for field in fields]
    parts = (re.escape(text) + value for text, value in zip(texts, [*values, ""], strict=True))
    pattern = re.compile("".join(parts) + _VERSION + re.escape(extension))
    names = trees.names_in(directory)
    # A metric such as val/loss puts a slash in the name, and so the file in a folder.
    if names and "/" in template:
        names = [name for name in trees.files_under(directory) if not name.startswith(".")]
    return [directory / name for name in names if pattern.fullmatch(name)]


def newest_whole(directory: Path, lasts: list[Path], others: list[Path]) -> Path | None:
    """Return the newest of ``lasts`` if it is whole, and otherwise the whole file of the highest step."""
    if not (lasts or others):
        return None
    # Lightning goes by the time of writing here, so a run that started afresh outranks an earlier one.
    first = sorted(lasts, key=lambda path: path.lstat().st_mtime_ns)[-1:]
    troubles: list[str] = []
    found = fallback.first_whole(first, wholeness.check_torch_file, troubles)
    if not found:
        rest = sorted({*lasts, *others}.difference(first), key=_rank, reverse=True)
        found = fallback.first_whole(rest, wholeness.check_torch_file, troubles)
    if not found:
        raise fallback.none_whole(directory, troubles)
    fallback.warn_of_fallback(troubles, found[0])
    return found[0]


def _rank(path: Path) -> tuple[float, int]:
    return _global_step(path), path.lstat().st_mtime_ns


def _global_step(path: Path) -> float:
    """Read the step without running the pickle. A file's time would not survive a copy."""
    try:
        pickled = read_record(path, "data.pkl")
    except Exception as error:
        if not fallback.is_ruin(error):
            raise
        # It may have been the newest, so it is tried first, and the resume warns of it.
        return math.inf
    after_key = False
    for opcode, value, _ in pickletools.genops(pickled) if pickled else ():
        if after_key and "INT" in opcode.name:
            return int(str(value))
        after_key |= value == "global_step"
    return -1
