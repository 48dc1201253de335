"""What one round hands on to the next, so that the next need not make it again.

Each round starts a new process. Its timed save must replace an old checkpoint, and making one takes as
long as the timed save itself. The checkpoints of the strategy's last round serve as well, if it has
nothing in memory to warm up.
"""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from durabench.banks.fingerprint import Fingerprint
from durabench.records.sizes import MIB
from durabench.runs import needs
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import Plan
from durabench.storage.directory import Directory
from durabench.storage.facts import free_bytes

#: The checkpoints that wait for a later round take at most this many times the bank's size.
_MOST_BANKS = 2
#: A strategy whose saves took more memory than this may have buffers, which only a full save warms up.
_MOST_MEMORY_BYTES = 16 * MIB


@dataclass(frozen=True)
class OldCheckpoints:
    """A directory as a round left it, after its last save was verified."""

    directory: Path
    step: int
    #: Closing this removes the directory.
    removal: ExitStack = field(repr=False)


def can_carry(plan: Plan, candidate: StrategyCandidate) -> bool:
    """A mount or an image would have to stay up, and a tmpfs would hold the files in memory."""
    strategy, storage = candidate.strategy, candidate.storage
    plain = isinstance(storage, Directory) and not (storage.target.volatile or storage.target.mount)
    blocking_recipe = strategy.snippet is not None and strategy.stateless and not strategy.copies
    return plain and blocking_recipe and plan.ranks.total == 1


def most_carried_bytes(plan: Plan) -> int:
    if not (timing := plan.timing) or timing.rounds == 1:
        return 0
    banks = sum(c.strategy.keeps for c in plan.strategy_candidates if can_carry(plan, c))
    return min(banks, _MOST_BANKS) * timing.bank.size_bytes


class Carried:
    """The bank's fingerprint, and the directories that wait for their candidates' next rounds."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._candidates = plan, plan.strategy_candidates
        self.fingerprint: Fingerprint | None = None
        self._waiting: dict[int, OldCheckpoints] = {}

    def take(self, index: int) -> OldCheckpoints | None:
        """Return a candidate's old checkpoints, which are then the caller's to remove."""
        return self._waiting.pop(index, None)

    def offer(self, index: int, old: OldCheckpoints, extra_memory_bytes: int) -> None:
        """Keep the checkpoints if the next round can use them and there is room, or else remove them."""
        if extra_memory_bytes <= _MOST_MEMORY_BYTES and self._has_room_for(index):
            self._waiting[index] = old
        else:
            old.removal.close()

    def keep_only(self, indices: Collection[int]) -> None:
        for index in self._waiting.keys() - set(indices):
            self._waiting.pop(index).removal.close()

    def _has_room_for(self, index: int) -> bool:
        plan, candidate = self._plan, self._candidates[index]
        if not (plan.timing and can_carry(plan, candidate)):
            return False
        banks = sum(self._candidates[n].strategy.keeps for n in (index, *self._waiting))
        if banks * plan.timing.bank.size_bytes > most_carried_bytes(plan):
            return False
        # Twice what the run needs stays free, since a nearly full disk is slower.
        needed_bytes = max(needs.disk_bytes(plan, other) for other in self._candidates)
        return free_bytes(candidate.storage.directory) >= 2 * needed_bytes
