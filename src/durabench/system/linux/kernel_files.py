"""Reads the small text files in which a system describes itself, such as those in ``/proc``."""

from pathlib import Path


def text_or_empty(path: str | Path) -> str:
    """Return a file's text without surrounding space, or "" if this system has no such file to read."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
