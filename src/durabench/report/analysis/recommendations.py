"""Chooses, among the strategies that are safe on a target, the ones to recommend.

On a mount where none is safe, it chooses among those that are safe on the client: see ``mount_limits``.
"""

from collections import defaultdict
from dataclasses import dataclass

from durabench.records.cells import Level, Row
from durabench.records.prospects import beyond_recommending, usable_on_a_mount
from durabench.records.results import ResultFile
from durabench.records.schema import MountFacts, Target
from durabench.records.speed.fair_times import fair_times, taken_in_turns
from durabench.records.speed.intervals import Ranking
from durabench.records.speed.standings import confidence_for, standing
from durabench.records.targets import why_not_durable
from durabench.records.verdicts import Fault
from durabench.report.analysis.mount_causes import client_keeps_data
from durabench.report.analysis.mount_limits import cause_in_the_client
from durabench.report.analysis.timings import (
    Measure,
    StrategyTimings,
    TimingGroup,
    measure_of_arrival,
    timing_groups,
)
from durabench.report.labels import parties
from durabench.report.load.results import Results


@dataclass(frozen=True)
class FastestStrategy:
    """The safe strategy with the lowest median of one measure."""

    timings: StrategyTimings
    measure: Measure
    #: The nearest rival that the rounds do not show to be slower. One that ties comes last.
    close_second: StrategyTimings | None = None
    #: Why the rounds do not show that.
    doubt: Ranking | None = None
    #: Every rival that is neither shown to be slower nor shown to tie.
    unranked: tuple[StrategyTimings, ...] = ()


@dataclass(frozen=True)
class Recommendation:
    """What to use on one target. If no strategy is safe there, ``why_none`` explains it."""

    group: TimingGroup
    least_stall: FastestStrategy | None = None
    soonest_durable: FastestStrategy | None = None
    why_none: str = ""
    #: The two are safe only on the client, and the second is the one soonest at the server.
    limited: bool = False
    #: If no power cut was judged and those two may not flush all they must, the fastest that does.
    flushes_everything: StrategyTimings | None = None

    @property
    def recommended(self) -> list[StrategyTimings]:
        """The two fastest strategies, or one if they are the same, or none."""
        both = (self.least_stall, self.soonest_durable)
        return list(dict.fromkeys(fastest.timings for fastest in both if fastest))


def recommend(results: Results) -> list[Recommendation]:
    """Return, for each timed target, a recommendation for one process and one for several ranks."""
    by_target: dict[tuple[str, bool], list[Recommendation]] = defaultdict(list)
    for group in timing_groups(results):
        if group.strategies:
            sharded = group.ranks > 1
            by_target[group.target, sharded].append(_recommend_from(group, results))
    return [max(candidates, key=_usefulness) for candidates in by_target.values()]


def _usefulness(recommendation: Recommendation) -> tuple[bool, bool, int, int, int]:
    """Prefer a group that has a safe strategy, then one that compares more, then the largest."""
    group = recommendation.group
    found = bool(recommendation.recommended), not recommendation.limited
    return *found, len(group.strategies), group.size_bytes, group.ranks


def _recommend_from(group: TimingGroup, results: Results) -> Recommendation:
    files = results.files_that_timed([group.target])
    if safe := [t for t in group.strategies if results.safety.level_of(t.row) is Level.SAFE]:
        least_stall = _fastest(safe, "stall_s", files)
        return Recommendation(group, least_stall, _fastest(safe, "durable_s", files))
    facts = results.targets[group.target].mount
    if facts and (usable := _usable_on_a_mount(group, facts, results)):
        measure = measure_of_arrival(usable)
        both = _fastest(usable, "stall_s", files), _fastest(usable, measure, files)
        doubted = [one.timings for one in both if _may_skip_a_flush(one.timings.row, results)]
        careful = [t for t in usable if doubted and _is_proven(t.row, results)]
        fallback = min(careful, key=lambda timings: timings.median_s(measure), default=None)
        return Recommendation(group, *both, limited=True, flushes_everything=fallback)
    return Recommendation(group, why_none=_why_none_is_safe(group, results))


def _usable_on_a_mount(
    group: TimingGroup, facts: MountFacts, results: Results
) -> list[StrategyTimings]:
    rows = usable_on_a_mount((timings.row for timings in group.strategies), facts, results.safety)
    return [timings for timings in group.strategies if timings.row in rows]


def _is_proven(row: Row, results: Results) -> bool:
    return any(search.strategy.proven for search in results.safety.cell(row, Fault.KILL).searches)


def _may_skip_a_flush(row: Row, results: Results) -> bool:
    cuts = results.safety.evidence(row, Fault.POWER_CUT)
    return cuts.level is Level.UNKNOWN and not _is_proven(row, results)


def _fault_of_the_mount(group: TimingGroup, results: Results) -> str:
    """Say what the mount does to every strategy, if that is why none can be named."""
    if not (facts := results.targets[group.target].mount):
        return ""
    if facts.survives_client_loss is False:
        cause = client_keeps_data(facts)
        return f"No strategy is safe on it. {cause.explanation} {cause.fix}"
    found = [cause_in_the_client(timings.row, results.safety) for timings in group.strategies]
    if not (found[0] and all(found)):
        return ""
    blame = f"Every strategy timed here can fail, through the fault of {parties(found[0])}."
    return f"{blame} {found[0].explanation} {found[0].fix}"


def _why_none_is_safe(group: TimingGroup, results: Results) -> str:
    target = results.targets[group.target]
    if why := why_not_durable(target) or _fault_of_the_mount(group, results):
        return why
    if all(beyond_recommending(timings.row, results.safety) for timings in group.strategies):
        return f"Every strategy timed here can lose data. Try --strategy {_safer_on(target)}."
    if not all(file.complete for file in results.sources if group.target in file.targets):
        return "The run was cut short, so no strategy is known to be safe."
    return "No strategy was shown to be safe under every fault: see what was not tested."


def _safer_on(target: Target) -> str:
    """On a mount, or without a journal, a rename over the old file can lose both versions."""
    if target.journal is False:
        # ``Saver`` renames over the old file when it saves a step again, and this never does.
        return "marker+fsync+dirsync"
    return "saver" if target.mount else "durable"


def _fastest(
    strategies: list[StrategyTimings], measure: Measure, files: list[ResultFile]
) -> FastestStrategy:
    in_turns = taken_in_turns(files)
    times = {timings: fair_times(timings.measured(measure), in_turns) for timings in strategies}
    found = standing(times, confidence_for(file.run for file in files))
    if not found.doubts:
        return FastestStrategy(found.leader, measure)
    second = next(iter(found.open or found.doubts))
    return FastestStrategy(found.leader, measure, second, found.doubts[second], tuple(found.open))
