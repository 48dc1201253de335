"""All that a run will do, settled and checked before any of it starts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from durabench.banks.spec import BankSpec
from durabench.engines.budget import Budget
from durabench.engines.engine import Engine
from durabench.records.result_writer import now
from durabench.records.schema import Note, Record, Run, Wanted
from durabench.records.speed.standings import MOST_ROUNDS
from durabench.records.verdicts import Fault
from durabench.runs.candidates import Candidate, StrategyCandidate
from durabench.storage.storage import Storage
from durabench.strategies.contract import StrategySpec
from durabench.system.machine import describe_machine
from durabench.system.processes.children import time_limit_s


@dataclass(frozen=True)
class SearchSettings:
    """What holds for every search of a plan."""

    faults: tuple[Fault, ...]
    budget: Budget = field(default_factory=Budget)
    #: The one engine to use, if the user chose one.
    engine: Engine | None = None
    seed: int = 0


@dataclass(frozen=True)
class TimingSettings:
    """What is done with the bank at its full size."""

    bank: BankSpec
    rounds: int
    #: How many times each strategy is killed at this size.
    kills: int = 0
    #: The names of the strategies that also save without a pause, for ``sustain_s``.
    sustained: frozenset[str] = frozenset()
    sustain_s: float = 0
    timeout_s: float | None = None
    #: After ``rounds``, the strategies that might be recommended get more, until they are ranked.
    adaptive: bool = False
    #: ``Run.flags`` explains these.
    flags: tuple[str, ...] = ()

    @property
    def limit_s(self) -> float:
        """The time limit on one save or load."""
        return self.timeout_s or time_limit_s(self.bank.size_bytes)


@dataclass(frozen=True)
class RankLayout:
    """How many ranks save together, which one this process is, and how many are on its host."""

    total: int = 1
    rank: int = 0
    local: int = 1


@dataclass(frozen=True)
class Plan:
    """The candidates of one run, and what is to be done with them."""

    command: str
    candidates: tuple[Candidate, ...]
    searches: SearchSettings
    timing: TimingSettings | None = None
    ranks: RankLayout = RankLayout()
    #: The largest bank that it saves. An audit has none.
    bank: BankSpec | None = None
    workload: str = ""
    label: str = ""
    notes: tuple[Note, ...] = ()
    #: How fast a trial write was in each directory, for the estimate alone.
    raw_bytes_per_s: Mapping[Path, float] = field(default_factory=dict)

    @property
    def strategy_candidates(self) -> list[StrategyCandidate]:
        return [c for c in self.candidates if isinstance(c, StrategyCandidate)]

    @property
    def strategies(self) -> list[StrategySpec]:
        specs = (candidate.strategy for candidate in self.strategy_candidates)
        return list({(spec.name, spec.format): spec for spec in specs}.values())

    @property
    def storages(self) -> list[Storage]:
        """Every storage on which something is tested."""
        own = (candidate.storage for candidate in self.strategy_candidates)
        others = (s for c in self.candidates for f in self.searches.faults for s in c.places(f))
        return list(dict.fromkeys([*own, *others]))

    def header(self) -> Run:
        libraries = {library for strategy in self.strategies for library in strategy.libraries}
        return Run(
            command=self.command,
            started_at=now(),
            label=self.label,
            workload=self.workload,
            seed=self.searches.seed,
            rounds=self.timing.rounds if self.timing else 0,
            most_rounds=MOST_ROUNDS if self.timing and self.timing.adaptive else 0,
            flags=list(self.timing.flags) if self.timing else [],
            bank=self.bank.facts() if self.bank else None,
            machine=describe_machine(sorted(libraries)),
            strategies=list(dict.fromkeys(candidate.facts() for candidate in self.candidates)),
            wanted=list(self._wanted()),
        )

    def opening_records(self) -> list[Record]:
        """Return the records that follow the header, before anything has run."""
        return [*(storage.target for storage in self.storages), *self.notes]

    def _wanted(self) -> Iterator[Wanted]:
        for candidate in self.candidates:
            control = [Fault.NONE] if isinstance(candidate, StrategyCandidate) else []
            for fault in (*control, *self.searches.faults):
                for storage in candidate.places(fault):
                    yield Wanted(**candidate.cell(storage).model_dump(), fault=fault)
