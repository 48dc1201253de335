"""Adds up how much was searched.

A search's *bound* is the set of crash states that a pass needs. A *scenario* is something other than an
ordinary save that the job was doing, and has a search of its own. A cell may have a dozen of those, so
a report adds each to the ordinary search that the same engine made in the same run.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from durabench.records.cells import CellResult, SearchResult
from durabench.records.verdicts import Verdict, worst


@dataclass(frozen=True)
class Coverage:
    """How many crash states some searches tried."""

    tried: int
    planned: int
    #: The size of their bounds, and how much of that was tried. The first release recorded neither.
    bound: int
    tried_in_bound: int
    #: The states that were skipped, because each is the same as one that was planned.
    same: int

    @classmethod
    def of(cls, searches: Iterable[SearchResult]) -> "Coverage":
        found = list(searches)
        return cls(
            sum(search.tried for search in found),
            sum(search.total for search in found),
            sum(search.bound for search in found),
            sum(search.tried_in_bound for search in found),
            sum(trial.states_same for search in found for trial in search.trials.values()),
        )

    @property
    def beyond_bound(self) -> int:
        """How many further states were tried, those made to shrink a failure included."""
        return max(0, self.tried - self.tried_in_bound)


@dataclass(frozen=True)
class SearchGroup:
    """One engine's search of ordinary saves, if it made one, and then its searches of scenarios."""

    searches: list[SearchResult]

    @property
    def verdict(self) -> Verdict:
        return worst(search.verdict for search in self.searches)

    @property
    def coverage(self) -> Coverage:
        return Coverage.of(self.searches)

    @property
    def scenarios(self) -> list[str]:
        """The scenarios in which any state was tried."""
        return list(dict.fromkeys(s.scenario for s in self.searches if s.scenario and s.tried))

    @property
    def bounds(self) -> list[str]:
        """The words for the bound of its first search that has any."""
        for search in self.searches:
            if words := [trial.bound for trial in search.trials.values() if trial.bound]:
                return list(dict.fromkeys(words))
        return []


def search_groups(cell: CellResult) -> list[SearchGroup]:
    groups = [SearchGroup([search]) for search in cell.searches if not search.scenario]
    for search in cell.searches:
        if not search.scenario:
            continue
        alike = [
            group
            for group in groups
            if (group.searches[0].file, group.searches[0].engine) == (search.file, search.engine)
        ]
        if alike:
            # ``run`` also makes one kill at full size, which has no scenarios.
            min(alike, key=lambda group: group.searches[0].size_bytes).searches.append(search)
        else:
            groups.append(SearchGroup([search]))
    return groups
