"""What a strategy is, and what the harness knows of one before it runs."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

import torch

from durabench.records.schema import StrategyFacts
from durabench.snippets.snippet import Snippet

State = dict[str, torch.Tensor]
#: Each tensor's dtype and shape: what a resuming job knows from having built its model.
Layout = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]
#: The calls that durabench's own library needs from a target.
DURABLE_CALLS = frozenset({"rename", "fsync", "dirsync"})


class Strategy(Protocol):
    """A way to save and to resume.

    It may also have ``phases_s`` (seconds by phase) and ``io_mode`` (``direct`` or ``buffered``), which
    are read after each acknowledgement.
    """

    def save(self, state: State, step: int) -> Future[Any] | None:
        """Acknowledges the step by returning ``None``, or by finishing the future."""

    def load(self) -> State | None: ...


class RankSupport(Enum):
    """How a strategy saves when a job has several ranks."""

    #: It cannot: it runs in one process only.
    NONE = auto()
    #: Each rank saves its own shard with it, and durabench adds the commit over all shards.
    SHARDED = auto()
    #: All ranks call it together, and it coordinates them itself.
    COLLECTIVE = auto()
    #: The same, and every rank must see the same directory.
    COLLECTIVE_IN_ONE_DIRECTORY = auto()


@dataclass(frozen=True)
class StrategySpec:
    """How to build a strategy, and all that the harness knows about it before it runs."""

    name: str
    format: str
    build: Callable[[Path, Layout], Strategy]
    #: How many checkpoints it keeps. One more save than that makes it rotate.
    keeps: int = 1
    #: Whether a save reuses the old checkpoint's space, rather than needing room beside it.
    in_place: bool = False
    #: The memory that saving takes beyond the bank's own, in banks.
    copies: int = 0
    #: Calls that a target must allow: any of ``rename``, ``link``, ``symlink``, ``fsync``, ``dirsync``.
    needs: frozenset[str] = frozenset()
    #: Distributions whose versions belong in the result file.
    libraries: tuple[str, ...] = ()
    #: Raises ``BadInputError`` for a bank that it cannot hold.
    check: Callable[[Layout], None] = lambda layout: None
    #: Its instances share nothing but the directory, so a writer need not load before it saves.
    stateless: bool = False
    #: The user's own class, of which nothing is known, so that it is searched more widely.
    users_own: bool = False
    rank_support: RankSupport = RankSupport.NONE
    #: The code that ``build`` runs, if this is a recipe or calls durabench's own library.
    snippet: Snippet | None = None
    #: ``StrategyFacts`` explains these four.
    proven: bool = False
    exposes_unfinished_files: bool = False
    loader_verifies: bool = False
    source: str = ""

    def facts(self) -> StrategyFacts:
        return StrategyFacts.model_validate(self, from_attributes=True)


def wait_for_acknowledgement(returned: object) -> None:
    """Waits on what ``save`` returned, and raises its error. The parent bounds the wait."""
    if returned is None:
        return
    if not callable(result := getattr(returned, "result", None)):
        raise TypeError(f"save must return None or a Future, not {type(returned).__name__}")
    result()
