"""Candidates: each is one thing to be tested on one storage."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

from durabench.banks.spec import BankSpec
from durabench.engines.costs import Pace
from durabench.engines.engine import Engine
from durabench.records.schema import Cell, StrategyFacts
from durabench.records.targets import mount_faults_of
from durabench.records.verdicts import MOUNT_FAULTS, Fault
from durabench.storage.storage import Storage
from durabench.strategies.contract import StrategySpec
from durabench.subjects.judgement import Judgement
from durabench.subjects.named_faults import subject_under
from durabench.subjects.scenario import Scenario
from durabench.subjects.script import Script
from durabench.subjects.strategy import StrategySubject
from durabench.subjects.subject import Subject


@dataclass(frozen=True)
class Candidate(ABC):
    """Something to be crashed, and where."""

    #: Where it is timed, killed and given errors.
    storage: Storage
    #: Where the power is cut under it: the same storage, or images in its directory.
    cut_on: tuple[Storage, ...]
    #: Why nothing can be learnt of it, if that is so.
    skip_reason: Judgement | None = field(default=None, kw_only=True)
    #: How fast it is, once a run with no fault has shown that.
    pace: Pace | None = field(default=None, kw_only=True)
    #: What is crashed besides its ordinary saves. The control run and the probes find these.
    scenarios: tuple[Scenario, ...] = field(default=(), kw_only=True)
    #: Under the default budget, its searches finish their bounds and try no optional states.
    bound_only: bool = field(default=False, kw_only=True)

    def places(self, fault: Fault) -> tuple[Storage, ...]:
        if fault in MOUNT_FAULTS and not mount_faults_of(self.storage.target):
            return ()
        return self.cut_on if fault is Fault.POWER_CUT else (self.storage,)

    @abstractmethod
    def facts(self) -> StrategyFacts: ...

    @abstractmethod
    def cell(self, storage: Storage) -> Cell: ...

    @abstractmethod
    def subject_for(self, engine: Engine, fault: Fault = Fault.NONE) -> Subject: ...

    def __str__(self) -> str:
        cell = self.cell(self.storage)
        name = f"{cell.strategy} ({cell.format})" if cell.format else cell.strategy
        return f"{name} on {cell.target}"


@dataclass(frozen=True)
class GivenSubject(Candidate):
    """A subject that is crashed just as it is: an audited program, or the writer of a real cut."""

    subject: Subject
    known: StrategyFacts

    def facts(self) -> StrategyFacts:
        return self.known

    def cell(self, storage: Storage) -> Cell:
        return storage.cell(self.known.name, self.known.format, self.subject.size_bytes)

    def subject_for(self, engine: Engine, fault: Fault = Fault.NONE) -> Subject:
        return self.subject


@dataclass(frozen=True)
class StrategyCandidate(Candidate):
    """A strategy, which gets a control run first, and may be timed too."""

    strategy: StrategySpec
    #: The bank that searches save.
    bank: BankSpec
    timeout_s: float | None = None
    #: The saves in a trial. By default there are enough to delete a checkpoint that the trial wrote.
    steps: int | None = None

    @property
    def saves(self) -> int:
        return self.steps or self.strategy.keeps + 1

    def facts(self) -> StrategyFacts:
        return self.strategy.facts()

    def cell(self, storage: Storage) -> Cell:
        return storage.cell(self.strategy.name, self.strategy.format, self.bank.size_bytes)

    def subject_for(self, engine: Engine, fault: Fault = Fault.NONE) -> StrategySubject:
        # A simulated fault is derived from one run, in which the ranks meet in just one order.
        staggered = self.strategy.users_own and engine.name.simulated
        script = replace(Script.of_steps(self.saves), goes_on=fault is Fault.IO_ERROR)
        ordinary = StrategySubject(
            self.strategy, self.bank, None, self.timeout_s, self.storage.hosts, staggered, script
        )
        return subject_under(fault, ordinary)
