"""Recipes: the ways in which people save checkpoints by hand.

A recipe is a placement, which says what name the new file gets, and three options. Its name is the
placement followed by any of ``+fsync``, ``+dirsync`` and ``+async``.
"""

import itertools
from dataclasses import dataclass
from enum import StrEnum


class Placement(StrEnum):
    """Where a recipe writes the new checkpoint."""

    #: Over the old checkpoint, as plain ``torch.save`` does.
    OVERWRITE = "overwrite"
    #: Under a new name for each step.
    NEW_FILE = "new-file"
    #: Under a temporary name, which is then renamed over the old checkpoint.
    RENAME = "rename"
    #: Under a new name for each step, followed by an empty file that says it is complete.
    MARKER = "marker"


PLACEMENTS = tuple(placement.value for placement in Placement)
OPTIONS = ("fsync", "dirsync", "async")


@dataclass(frozen=True)
class Recipe:
    """A placement and its options. ``str`` gives its name."""

    placement: Placement
    fsync: bool = False
    dirsync: bool = False
    background: bool = False

    def __str__(self) -> str:
        chosen = zip(OPTIONS, (self.fsync, self.dirsync, self.background), strict=True)
        return "+".join([self.placement, *(option for option, on in chosen if on)])

    @property
    def numbered(self) -> bool:
        """Whether each step has a file name of its own."""
        return self.placement in (Placement.NEW_FILE, Placement.MARKER)


#: Every recipe, by the name that result files store.
RECIPES = {
    str(Recipe(placement, *options)): Recipe(placement, *options)
    for placement in Placement
    for options in itertools.product((False, True), repeat=len(OPTIONS))
}
