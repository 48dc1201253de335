"""Groups verdicts into a grid, with a row for each strategy on a target and a column for each fault."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from durabench.records.results import ResultFile, search_key
from durabench.records.schema import Cell, Outcome, StrategyFacts, Target, Trial, Wanted
from durabench.records.verdicts import EngineName, Fault, Reason, Verdict, worst


class Row(NamedTuple):
    """A way of saving on a target, at whatever size."""

    target: str
    strategy: str
    format: str
    ranks: int

    @classmethod
    def of(cls, cell: Cell | Wanted) -> "Row":
        return cls(cell.target, cell.strategy, cell.format, cell.ranks)

    @property
    def code(self) -> tuple[str, str, int]:
        """A key that is equal for the same way of saving on any target."""
        return self.strategy, self.format, self.ranks


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The states of one cell that one engine judged, in one scenario, size and run. It has at least one."""

    file: ResultFile
    outcomes: list[Outcome]
    trials: dict[str, Trial]

    @property
    def engine(self) -> EngineName:
        return self.outcomes[0].engine

    @property
    def scenario(self) -> str:
        return self.outcomes[0].scenario

    @property
    def size_bytes(self) -> int:
        return self.outcomes[0].size_bytes

    @property
    def target(self) -> Target:
        return self.file.targets[self.outcomes[0].target]

    @property
    def strategy(self) -> StrategyFacts:
        name, format = self.outcomes[0].strategy, self.outcomes[0].format
        known = (s for s in self.file.run.strategies if (s.name, s.format) == (name, format))
        return next(known, StrategyFacts(name=name, format=format))

    @cached_property
    def counts(self) -> Counter[Verdict]:
        return Counter(outcome.verdict for outcome in self.outcomes)

    @cached_property
    def reasons(self) -> set[Reason]:
        return {outcome.reason for outcome in self.outcomes if outcome.reason}

    @property
    def verdict(self) -> Verdict:
        return worst(self.counts)

    @property
    def ends_at_failure(self) -> bool:
        """Whether it was set to end at its first failure, which need not be the worst."""
        return any(trial.ends_at_failure for trial in self.trials.values())

    @property
    def tried(self) -> int:
        return sum(count for verdict, count in self.counts.items() if verdict.tested)

    @property
    def total(self) -> int:
        untried = (max(0, t.states_total - t.states_tried) for t in self.trials.values())
        return self.tried + sum(untried)

    @property
    def bound(self) -> int:
        """How many states a pass needs. The first release did not record that, and gives 0."""
        return sum(trial.required_total for trial in self.trials.values())

    @property
    def tried_in_bound(self) -> int:
        return sum(min(t.required_tried, t.required_total) for t in self.trials.values())


class Level(StrEnum):
    """What verdicts and their coverage add up to, in order from worst to best."""

    UNSAFE = "unsafe"
    UNKNOWN = "unknown"
    SAFE = "safe"

    @property
    def exit_status(self) -> int:
        return {Level.UNSAFE: 1, Level.UNKNOWN: 3, Level.SAFE: 0}[self]


@dataclass(frozen=True)
class Gap:
    """One reason why a cell that showed no loss is not known to be safe."""

    message: str
    #: The command whose result would settle it. Words in capitals are for the user to fill in.
    command: str = ""


@dataclass(frozen=True, eq=False)
class CellResult:
    """All the searches of one row under one fault, and what keeps their passes from counting."""

    row: Row
    fault: Fault
    searches: list[SearchResult]
    gaps: Sequence[Gap] = ()

    @property
    def verdict(self) -> Verdict:
        return worst(search.verdict for search in self.searches)

    @property
    def level(self) -> Level:
        if self.verdict.unsafe:
            return Level.UNSAFE
        return Level.SAFE if self.verdict.tested and not self.gaps else Level.UNKNOWN

    @property
    def deciding(self) -> list[SearchResult]:
        """The searches that gave the worst verdict."""
        return [search for search in self.searches if search.verdict is self.verdict]

    @property
    def may_be_worse(self) -> bool:
        """Whether every search that failed stopped there, and so none looked for a worse failure."""
        failed = [search for search in self.searches if search.verdict.unsafe]
        return bool(failed) and all(search.ends_at_failure for search in failed)

    @property
    def modelled(self) -> bool:
        """Whether the verdict rests on the model alone: it may happen, and was not seen to."""
        return self.verdict.tested and all(s.engine is EngineName.MODEL for s in self.deciding)


def is_plain_torch_save(row: Row) -> bool:
    """Whether the row does what ``torch.save(state, path)`` does, which most users do today."""
    return (row.strategy, row.format) == ("overwrite", "torch")


def grouped(sources: Sequence[ResultFile]) -> dict[tuple[Row, Fault], list[SearchResult]]:
    """Return the searches of each cell that was tested or wanted, in the order of the files."""
    cells: dict[tuple[Row, Fault], list[SearchResult]] = defaultdict(list)
    for file in sources:
        searches: dict[tuple[object, ...], SearchResult] = {}
        for outcome in file.outcomes:
            key = search_key(outcome)
            if key not in searches:
                searches[key] = SearchResult(file, [], {})
                cells[Row.of(outcome), outcome.fault].append(searches[key])
            searches[key].outcomes.append(outcome)
        for trial in file.trials:
            if search := searches.get(search_key(trial)):
                search.trials[trial.id] = trial
        for wanted in file.wanted:
            cells.setdefault((Row.of(wanted), wanted.fault), [])
    return dict(cells)
