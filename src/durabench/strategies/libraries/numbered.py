"""Checkpoints with a number in their name, for libraries that leave the choice to their user."""

import re
from pathlib import Path


def newest_first(directory: Path, pattern: str) -> dict[int, Path]:
    """The entries that match ``pattern``, by the number that its one group captures."""
    paths = directory.iterdir() if directory.is_dir() else ()
    found = {int(match[1]): path for path in paths if (match := re.fullmatch(pattern, path.name))}
    return dict(sorted(found.items(), reverse=True))
