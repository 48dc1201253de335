"""The recovery grid: what all the crash states of a strategy, a target and a fault add up to."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from durabench.records.schema import Cell, Outcome, Trial
from durabench.records.sizes import format_size
from durabench.records.verdicts import EngineName, Fault, Verdict, worst
from durabench.report.blocks import Tone, tone_of
from durabench.report.load.results import Results, Source, search_key
from durabench.report.wording import listed, strategy_name

#: A sample this small misses a window of a seventh of the states about one time in twenty.
FEW_STATES = 20


class Row(NamedTuple):
    """A way of saving on a target, at whatever size."""

    target: str
    strategy: str
    format: str
    ranks: int

    @classmethod
    def of(cls, cell: Cell) -> "Row":
        return cls(cell.target, cell.strategy, cell.format, cell.ranks)

    @property
    def name(self) -> str:
        ranks = f", {self.ranks} ranks" if self.ranks > 1 else ""
        return strategy_name(self.strategy, self.format) + ranks


@dataclass(frozen=True, eq=False)
class Search:
    """The states that one engine judged, at one bank size, in one run."""

    source: Source
    outcomes: list[Outcome]
    trials: dict[str, Trial]

    @property
    def engine(self) -> EngineName:
        return self.outcomes[0].engine

    @cached_property
    def counts(self) -> Counter[Verdict]:
        return Counter(outcome.verdict for outcome in self.outcomes)

    @property
    def verdict(self) -> Verdict:
        return worst(self.counts)

    @property
    def tried(self) -> int:
        return sum(count for verdict, count in self.counts.items() if verdict.tested)

    @property
    def total(self) -> int:
        return self.tried + sum(
            max(0, trial.states_total - trial.states_tried) for trial in self.trials.values()
        )

    @property
    def means(self) -> str:
        """The engine, and its filesystem where that was not the target's own."""
        first = self.outcomes[0]
        own = first.filesystem == self.source.targets[first.target].filesystem
        return str(self.engine) if own else f"{self.engine} on {first.filesystem}"

    @property
    def basis(self) -> str:
        return bases_of([self])


def bases_of(searches: list[Search]) -> str:
    """What their verdicts are worth: each engine, with the sizes of bank that it tried."""
    sizes: dict[str, set[int]] = defaultdict(set)
    for search in searches:
        sizes[search.means].add(search.outcomes[0].size_bytes)
    # An audited program has no bank.
    return ", ".join(
        f"{means} at {_span(sorted(found))}" if any(found) else means
        for means, found in sizes.items()
    )


def _span(sizes_bytes: list[int]) -> str:
    names = list(map(format_size, sizes_bytes))
    return listed(names) if len(names) < 3 else f"{names[0]} to {names[-1]}"


@dataclass(frozen=True, eq=False)
class Finding:
    """One cell of the grid. With no search at all it is untested."""

    row: Row
    fault: Fault
    searches: list[Search]

    @property
    def verdict(self) -> Verdict:
        return worst(search.verdict for search in self.searches)

    @property
    def deciding(self) -> list[Search]:
        """The searches that gave the verdict."""
        return [search for search in self.searches if search.verdict is self.verdict]

    @property
    def basis(self) -> str:
        return bases_of(self.deciding)

    @property
    def modelled(self) -> bool:
        """Whether the verdict rests on the model alone: it may happen, and was not seen to."""
        return self.verdict.tested and all(s.engine is EngineName.MODEL for s in self.deciding)

    @property
    def sampled(self) -> bool:
        """Whether states were left untried. A pulled plug makes one state of countless."""
        return any(s.tried < s.total or s.engine is EngineName.PLUG for s in self.searches)

    @property
    def thin(self) -> bool:
        """A pass on a handful of states. Searches do not add up, since they may try the same ones."""
        few = all(search.tried < FEW_STATES for search in self.searches)
        return self.verdict is Verdict.INTACT and self.sampled and few

    @property
    def moot(self) -> bool:
        """Intact after a power cut, on a target in memory: true of the code, and never of the target."""
        in_memory = any(s.source.targets[s.outcomes[0].target].volatile for s in self.searches)
        return in_memory and self.fault is Fault.POWER_CUT and self.verdict is Verdict.INTACT

    @property
    def tone(self) -> Tone:
        return "unknown" if self.moot else tone_of(self.verdict)

    @property
    def wording(self) -> str:
        if self.moot:
            return "intact if on a disk"
        if not (self.modelled and self.verdict.unsafe):
            return self.verdict
        return "may fail" if self.verdict is Verdict.FAILED else f"may be {self.verdict}"

    @property
    def reasons(self) -> list[str]:
        """Why states went untested."""
        details = (o.detail for s in self.searches for o in s.outcomes if not o.verdict.tested)
        return list(dict.fromkeys(detail or "No reason was recorded." for detail in details))


class Grid:
    def __init__(self, results: Results) -> None:
        self.sources, self.targets = results.sources, results.targets
        self._searches: dict[tuple[Row, Fault], list[Search]] = defaultdict(list)
        for source in results.sources:
            for search in _searches(source):
                first = search.outcomes[0]
                self._searches[Row.of(first), first.fault].append(search)
        seen = dict.fromkeys(row for row, _ in self._searches)
        by_strategy: dict[tuple[object, ...], list[Row]] = defaultdict(list)
        for row in seen:
            by_strategy[row[1:]].append(row)
        #: A strategy's targets stand together, so that filesystems can be compared.
        self.rows = [row for rows in by_strategy.values() for row in rows]
        self.faults = [f for f in Fault if any(f is fault for _, fault in self._searches)]

    def finding(self, row: Row, fault: Fault) -> Finding:
        return Finding(row, fault, self._searches.get((row, fault), []))

    @property
    def findings(self) -> list[Finding]:
        """Those with at least one record."""
        cells = (self.finding(row, fault) for row in self.rows for fault in self.faults)
        return [finding for finding in cells if finding.searches]


def _searches(source: Source) -> list[Search]:
    found: dict[tuple[object, ...], Search] = {}
    for outcome in source.outcomes:
        key = search_key(outcome)
        if key not in found:
            found[key] = Search(source, [], {})
        found[key].outcomes.append(outcome)
    for trial in source.trials:
        if search := found.get(search_key(trial)):
            search.trials[trial.id] = trial
    return list(found.values())


def cell_title(finding: Finding) -> str:
    fault = "no fault" if finding.fault is Fault.NONE else finding.fault
    return f"{finding.row.name} on {finding.row.target}, {fault}"
