"""What one turn hands on to the next, so that the next need not make it again.

A timed save must replace an old checkpoint, and making one takes as long as the timed save itself. The
file that an earlier turn wrote and verified serves as well, if it holds the same bank in the same format.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from durabench.banks.fingerprint import Fingerprint
from durabench.records.schema import HOST
from durabench.records.sizes import MIB
from durabench.runs import needs
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import Plan
from durabench.storage.directory import Directory
from durabench.storage.facts import free_bytes
from durabench.storage.storage import Storage
from durabench.system.linux.cache import flush_tree

#: A smaller bank is saved so quickly that handing it on would gain nothing.
_SMALLEST_BANK_BYTES = MIB
_CHECKPOINTS = "*.pt"


@dataclass(frozen=True)
class OldCheckpoint:
    """A file that a turn left behind, flushed and evicted from the page cache."""

    path: Path
    #: It holds this step, or an earlier one.
    step: int


def can_carry(plan: Plan, candidate: StrategyCandidate) -> bool:
    """Whether the candidate can start from the files of other turns.

    A background saver cannot, because only a full save warms up the memory for its copy.
    """
    return _can_hand_on(plan, candidate) and not candidate.strategy.copies


def _can_hand_on(plan: Plan, candidate: StrategyCandidate) -> bool:
    """A mount or an image would have to stay up, and a tmpfs would hold the files in memory."""
    strategy, storage, bank = (
        candidate.strategy,
        candidate.storage,
        plan.timing and plan.timing.bank,
    )
    if not bank or bank.device != HOST or bank.size_bytes < _SMALLEST_BANK_BYTES:
        return False
    plain = isinstance(storage, Directory) and not (storage.target.volatile or storage.target.mount)
    return plain and strategy.torch_files and plan.ranks.total == 1


def most_carried_bytes(plan: Plan) -> int:
    """Return the most that waits on any one target."""
    if not (timing := plan.timing) or timing.rounds * len(plan.candidates) == 1:
        return 0
    keeps = (c.strategy.keeps for c in plan.strategy_candidates if can_carry(plan, c))
    return max(keeps, default=0) * timing.bank.size_bytes


def put_in_place(old: Sequence[OldCheckpoint], directory: Path) -> None:
    """Move the old files over the checkpoints that a rehearsal left in the directory."""
    for each, stand_in in zip(old, sorted(directory.glob(_CHECKPOINTS)), strict=True):
        each.path.replace(stand_in)
    for folder in {directory, *(each.path.parent for each in old)}:
        flush_tree(folder)


@dataclass
class _Shelf:
    """The folder on one target in which old checkpoints wait, the oldest first."""

    directory: Path
    removal: ExitStack
    waiting: list[OldCheckpoint] = field(default_factory=list)


class Carried:
    """The bank's fingerprint, and the old checkpoints that wait for later turns."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._candidates = plan, plan.strategy_candidates
        self.fingerprint: Fingerprint | None = None
        self._shelves: dict[Storage, _Shelf] = {}
        self._numbers = count()

    def take(self, candidate: StrategyCandidate) -> list[OldCheckpoint]:
        """Return as many old checkpoints as the candidate keeps, or else none."""
        shelf, keeps = self._shelves.get(candidate.storage), candidate.strategy.keeps
        if not (shelf and len(shelf.waiting) >= keeps and can_carry(self._plan, candidate)):
            return []
        taken, shelf.waiting = shelf.waiting[:keeps], shelf.waiting[keeps:]
        return taken

    def offer(self, candidate: StrategyCandidate, directory: Path, step: int) -> None:
        """Move out as many of a verified turn's checkpoints as are wanted, if there is room for them."""
        plan, storage = self._plan, candidate.storage
        if not (plan.timing and _can_hand_on(plan, candidate)):
            return
        wanted = most_carried_bytes(plan) // plan.timing.bank.size_bytes
        # Twice what the run needs stays free, since a nearly full disk is slower.
        needed_bytes = max(needs.disk_bytes(plan, other) for other in self._candidates)
        if not wanted or free_bytes(storage.directory) < 2 * needed_bytes:
            return
        if storage not in self._shelves:
            removal = ExitStack()
            self._shelves[storage] = _Shelf(removal.enter_context(storage.fresh(0)), removal)
        shelf = self._shelves[storage]
        storage.evict(directory)
        for path in sorted(directory.glob(_CHECKPOINTS))[: wanted - len(shelf.waiting)]:
            moved = path.rename(shelf.directory / str(next(self._numbers)))
            shelf.waiting.append(OldCheckpoint(moved, step))
        flush_tree(shelf.directory)

    def keep_only(self, indices: Collection[int]) -> None:
        """Remove the old checkpoints that none of these candidates can use."""
        takers = (self._candidates[index] for index in indices)
        used = {candidate.storage for candidate in takers if can_carry(self._plan, candidate)}
        for storage in self._shelves.keys() - used:
            self._shelves.pop(storage).removal.close()
