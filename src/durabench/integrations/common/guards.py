"""Refuses what an integration cannot make safe, so that it is never silently unsafe."""

import os
import re
from pathlib import Path

from durabench.checkpoint.files import StrPath

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*(://|::)")


def require_methods(base: type, *names: str) -> None:
    """Raise if the framework's class lacks a method that we override, since it would not be called."""
    if missing := [name for name in names if not hasattr(base, name)]:
        package = base.__module__.partition(".")[0]
        raise ImportError(
            f"This release of {package} has no {base.__name__}.{missing[0]}, so durabench cannot "
            "make its checkpoints durable. docs/integrations.md names the releases that were tried."
        )


def not_covered(what: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(f"durabench cannot make checkpoints durable with {what}. {remedy}.")


def is_url(path: StrPath) -> bool:
    return bool(_URL.match(os.fspath(path).removeprefix("file://")))


def local_path(path: StrPath) -> Path:
    """Return the absolute path, read as fsspec would read it. Refuse a URL."""
    if is_url(path):
        raise not_covered(f"the URL {path}", "Save to a disk, or to a mount of that storage")
    return Path(os.fspath(path).removeprefix("file://")).expanduser().absolute()
