"""Prepares the folder of a checkpoint file, which a framework may have made without a flush."""

from pathlib import Path

from durabench.checkpoint.io import trees
from durabench.checkpoint.io.directories import make_directories


def make_durable_parent(path: Path) -> None:
    """Make the file's folder if need be, and return once the whole way to it would survive a crash."""
    make_directories(path.parent)
    trees.flush_ancestors(path.parent.resolve())
