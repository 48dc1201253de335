"""Ranks the targets of a result against each other, to say which disk or filesystem wins.

All targets of a ranking are judged by one strategy, or else it would rank the strategies. An image has
a cost of its own, so images are ranked only with images, and directories only with directories. So has
a mount that durabench serves on loopback. A mount's time runs until the server has the checkpoint.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from durabench.records.cells import Level
from durabench.records.schema import Target
from durabench.records.speed.fair_times import FairTimes, fair_ranking, fair_times, taken_in_turns
from durabench.records.speed.intervals import Ranking
from durabench.records.targets import is_served, why_not_durable
from durabench.report.analysis.timings import (
    StrategyTimings,
    TimingGroup,
    measure_of_arrival,
    timing_groups,
)
from durabench.report.load.results import Results


@dataclass(frozen=True, eq=False)
class Entrant:
    """One target in a ranking, with the times of the ranking's strategy on it."""

    timings: StrategyTimings
    #: The strategy's safety on this target.
    level: Level
    #: Whether a flush there reaches a medium that survives a power cut.
    durable: bool
    save: FairTimes
    #: ``None`` unless its restores were timed, and cold.
    restore: FairTimes | None

    @property
    def target(self) -> str:
        return self.timings.row.target


@dataclass(frozen=True)
class StorageRanking:
    """Two or more targets, which were timed with one strategy and one bank."""

    size_label: str
    #: The target whose saves are flushed soonest comes first.
    entrants: list[Entrant]
    #: The other timed targets of this kind, which lack that strategy or that bank.
    unranked: list[str]

    @property
    def eligible(self) -> list[Entrant]:
        """The targets that may win: the durable ones on which the strategy is safest."""
        durable = [entrant for entrant in self.entrants if entrant.durable]
        for level in (Level.SAFE, Level.UNKNOWN):
            if found := [entrant for entrant in durable if entrant.level is level]:
                return found
        return durable

    @property
    def leader(self) -> Entrant | None:
        return next(iter(self.eligible), None)

    @property
    def doubts(self) -> dict[Entrant, Ranking]:
        """The eligible targets that are not shown to be slower than the leader, and why not."""
        eligible = self.eligible
        found = {other: against(other.save, eligible[0].save) for other in eligible[1:]}
        return {other: why for other, why in found.items() if why is not Ranking.SLOWER}

    @property
    def fastest_to_restore(self) -> Entrant | None:
        """The eligible target that is shown to restore faster than all the others, if any is."""
        restores = {entrant: entrant.restore for entrant in self.eligible if entrant.restore}
        if len(restores) < len(self.eligible) or len(restores) <= 1:
            return None
        best, *others = sorted(restores, key=lambda entrant: restores[entrant].median_s)
        shown = all(against(restores[other], restores[best]) is Ranking.SLOWER for other in others)
        return best if shown else None


def against(times: FairTimes, leader: FairTimes) -> Ranking:
    """Rank times against the leader's. If the medians and the interval disagree, neither is trusted."""
    ranking = fair_ranking(times, leader)
    disagree = ranking is Ranking.FASTER and times.median_s >= leader.median_s
    return Ranking.TOO_CLOSE if disagree else ranking


def kind_of(target: Target) -> tuple[bool, bool]:
    """Return a key that is equal for targets whose times can be set against each other."""
    return target.image, is_served(target)


def storage_rankings(results: Results) -> list[StorageRanking]:
    """Return at most one ranking for each kind of target, with one rank and with several."""
    kinds: dict[tuple[object, ...], list[TimingGroup]] = defaultdict(list)
    for group in timing_groups(results):
        if group.strategies:
            kinds[kind_of(results.targets[group.target]), group.ranks > 1].append(group)
    return [ranking for groups in kinds.values() if (ranking := _ranking_of(groups, results))]


def _ranking_of(groups: list[TimingGroup], results: Results) -> StorageRanking | None:
    alike: dict[tuple[object, ...], list[StrategyTimings]] = defaultdict(list)
    for group in groups:
        files = results.files_that_timed([group.target])
        shapes = frozenset(file.run.bank.kind for file in files if file.run.bank)
        for timings in group.strategies:
            alike[timings.row.code, timings.size_bytes, shapes].append(timings)
    choices = [_entrants(found, results) for found in alike.values() if len(found) > 1]
    if not choices:
        return None
    entrants = max(choices, key=_usefulness)
    ranked = {entrant.target for entrant in entrants}
    size_label = next(g.size_label for g in groups if entrants[0].timings in g.strategies)
    unranked = dict.fromkeys(group.target for group in groups if group.target not in ranked)
    return StorageRanking(size_label, entrants, list(unranked))


def _entrants(strategies: list[StrategyTimings], results: Results) -> list[Entrant]:
    in_turns = taken_in_turns(results.files_that_timed([t.row.target for t in strategies]))
    entrants = []
    for timings in strategies:
        restores = [] if timings.restore_warm else timings.measured("restore_s")
        entrant = Entrant(
            timings,
            level=results.safety.level_of(timings.row),
            durable=not why_not_durable(results.targets[timings.row.target]),
            save=fair_times(timings.measured(measure_of_arrival([timings])), in_turns),
            restore=fair_times(restores, in_turns) if restores else None,
        )
        entrants.append(entrant)
    return sorted(entrants, key=lambda entrant: entrant.save.median_s)


def _usefulness(entrants: Sequence[Entrant]) -> tuple[float, ...]:
    """Prefer the most targets, then the safest strategy, the largest bank and the shortest time."""
    levels = [entrant.level for entrant in entrants]
    fastest = next((entrant for entrant in entrants if entrant.durable), entrants[0])
    return (
        *(len(entrants), levels.count(Level.SAFE), -levels.count(Level.UNSAFE)),
        *(fastest.timings.size_bytes, fastest.timings.row.ranks, -fastest.save.median_s),
    )
