"""Lists numbered checkpoints, for libraries that leave it to their user to find the newest."""

import re
from pathlib import Path


def newest_first(directory: Path, pattern: str) -> dict[int, Path]:
    """Return the entries that match ``pattern``, keyed by the number that its one group captures."""
    paths = directory.iterdir() if directory.is_dir() else ()
    found = {int(match[1]): path for path in paths if (match := re.fullmatch(pattern, path.name))}
    return dict(sorted(found.items(), reverse=True))
