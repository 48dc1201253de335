"""All that a run will do, settled and checked before any of it starts."""

from dataclasses import dataclass
from functools import cached_property

from durabench.banks.spec import BankSpec
from durabench.records.schema import Note
from durabench.records.verdicts import EngineName, Fault
from durabench.runs.places import Place
from durabench.strategies.contract import StrategySpec
from durabench.subjects.subject import Budget
from durabench.system.processes.children import time_limit_s


@dataclass(frozen=True)
class Plan:
    command: str
    #: Timed, and killed ``kills`` times.
    bank: BankSpec
    #: Put through every fault, at every point that ``budget`` allows.
    crash_bank: BankSpec
    strategies: tuple[StrategySpec, ...]
    #: Where saves are timed, killed and given errors.
    places: tuple[Place, ...]
    #: Where the power is cut.
    cut_places: tuple[Place, ...]
    faults: tuple[Fault, ...]
    budget: Budget
    seed: int = 0
    ranks: int = 1
    #: This process's rank, and how many run on its host.
    rank: int = 0
    local_ranks: int = 1
    rounds: int = 0
    kills: int = 0
    #: The one engine to use, if the user chose.
    engine: EngineName | None = None
    #: The names of the strategies that also save without a pause, for ``sustain_s``.
    sustained: frozenset[str] = frozenset()
    sustain_s: float = 0
    timeout_s: float | None = None
    workload: str = ""
    label: str = ""
    notes: tuple[Note, ...] = ()

    @property
    def all_places(self) -> list[Place]:
        return list(dict.fromkeys((*self.places, *self.cut_places)))

    @cached_property
    def shard(self) -> BankSpec:
        """This rank's part of the full bank."""
        return self.bank.shard(self.rank, self.ranks)

    @property
    def limit_s(self) -> float:
        """The time limit on one save or load of the full bank."""
        return self.timeout_s or time_limit_s(self.bank.size_bytes)
