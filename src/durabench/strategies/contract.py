"""What a strategy must do, and what the harness knows about one before it runs."""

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
#: Each tensor's dtype and shape. A resuming job knows this much from having built its model.
Layout = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]
#: The calls that durabench's own library needs from a target, though ``Saver`` needs no rename.
DURABLE_CALLS = frozenset({"rename", "fsync"})


class Strategy(Protocol):
    """A way to save and to resume.

    It may also have the attributes ``phases_s`` (seconds by phase) and ``io_mode`` (``direct`` or
    ``buffered``). The harness reads them after each acknowledgement.
    """

    def save(self, state: State, step: int) -> Future[Any] | None:
        """Save the state. Returning ``None``, or finishing the returned future, acknowledges the step."""

    def load(self) -> State | None: ...


class RankSupport(Enum):
    """How a strategy saves when a job has several ranks."""

    #: It cannot: it runs in one process only.
    NONE = auto()
    #: Each rank saves its own shard with it, and durabench adds the commit over all shards.
    SHARDED = auto()
    #: All ranks call it together, and it coordinates them itself.
    COLLECTIVE = auto()
    #: All ranks call it together, and they must all see the same directory.
    COLLECTIVE_IN_ONE_DIRECTORY = auto()


@dataclass(frozen=True)
class StrategySpec:
    """How to build a strategy, and all that the harness knows about it before it runs."""

    name: str
    format: str
    build: Callable[[Path, Layout], Strategy]
    #: How many checkpoints it keeps. The save after that many deletes or replaces one.
    keeps: int = 1
    #: Whether a save reuses the old checkpoint's space, rather than needing room beside it.
    in_place: bool = False
    #: How many extra copies of the bank it holds in memory.
    copies: int = 0
    #: The calls that a target must allow: any of ``rename``, ``link``, ``symlink``, ``fsync`` and
    #: ``dirsync``.
    needs: frozenset[str] = frozenset()
    #: The Python distributions whose versions go in the result file.
    libraries: tuple[str, ...] = ()
    #: A function that raises ``BadInputError`` for a bank that the strategy cannot save.
    check: Callable[[Layout], None] = lambda layout: None
    #: Whether it keeps nothing in memory between saves, so a writer need not load before it saves.
    stateless: bool = False
    #: Whether each checkpoint is one ``*.pt`` file in torch's format, which it knows only by name.
    torch_files: bool = False
    #: Whether it is the user's own class. Nothing is known about one, so it is searched more widely.
    users_own: bool = False
    rank_support: RankSupport = RankSupport.NONE
    #: The code that ``build`` runs, if this is a recipe or calls durabench's own library.
    snippet: Snippet | None = None
    #: ``StrategyFacts`` explains these five.
    proven: bool = False
    exposes_unfinished_files: bool = False
    loader_verifies: bool = False
    source: str = ""
    fix: str = ""

    def facts(self) -> StrategyFacts:
        return StrategyFacts.model_validate(self, from_attributes=True)


def wait_for_acknowledgement(returned: object) -> None:
    """Wait for the future that ``save`` returned, if any, and raise its error.

    There is no timeout here, because the parent process kills a child that takes too long.
    """
    if returned is None:
        return
    if not callable(result := getattr(returned, "result", None)):
        raise TypeError(f"save must return None or a Future, not {type(returned).__name__}")
    result()
