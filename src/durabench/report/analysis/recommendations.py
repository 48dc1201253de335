"""Chooses, among the strategies that are safe on a target, the ones to recommend."""

from collections import defaultdict
from dataclasses import dataclass

from durabench.records.cells import Level, Row
from durabench.records.targets import why_not_durable
from durabench.report.analysis.fair_times import fair_ranking, fair_times, taken_in_turns
from durabench.report.analysis.intervals import Ranking
from durabench.report.analysis.timings import Measure, StrategyTimings, TimingGroup, timing_groups
from durabench.report.load.results import Results


@dataclass(frozen=True)
class FastestStrategy:
    """The safe strategy with the lowest median of one measure."""

    timings: StrategyTimings
    #: The next fastest safe strategy, if the rounds do not show that it is really slower.
    close_second: StrategyTimings | None = None
    #: Why the rounds do not show that.
    doubt: Ranking | None = None


@dataclass(frozen=True)
class Recommendation:
    """What to use on one target. If no strategy is safe there, ``why_none`` explains it."""

    group: TimingGroup
    least_stall: FastestStrategy | None = None
    soonest_durable: FastestStrategy | None = None
    why_none: str = ""

    @property
    def recommended(self) -> list[StrategyTimings]:
        """The two fastest strategies, or one if they are the same, or none."""
        both = (self.least_stall, self.soonest_durable)
        return list(dict.fromkeys(fastest.timings for fastest in both if fastest))


def is_plain_torch_save(row: Row) -> bool:
    """Whether the row does what ``torch.save(state, path)`` does, which most users do today."""
    return (row.strategy, row.format) == ("overwrite", "torch")


def recommend(results: Results) -> list[Recommendation]:
    """Return, for each timed target, a recommendation for one process and one for several ranks."""
    by_target: dict[tuple[str, bool], list[Recommendation]] = defaultdict(list)
    for group in timing_groups(results):
        if group.strategies:
            sharded = group.ranks > 1
            by_target[group.target, sharded].append(_recommend_from(group, results))
    return [max(candidates, key=_usefulness) for candidates in by_target.values()]


def _usefulness(recommendation: Recommendation) -> tuple[bool, int, int, int]:
    """Prefer a group that has a safe strategy, then one that compares more, then the largest."""
    group = recommendation.group
    return bool(recommendation.recommended), len(group.strategies), group.size_bytes, group.ranks


def _recommend_from(group: TimingGroup, results: Results) -> Recommendation:
    if safe := [t for t in group.strategies if results.safety.level_of(t.row) is Level.SAFE]:
        in_turns = taken_in_turns(results.files_that_timed([group.target]))
        least_stall = _fastest(safe, "stall_s", in_turns)
        return Recommendation(group, least_stall, _fastest(safe, "durable_s", in_turns))
    return Recommendation(group, why_none=_why_none_is_safe(group, results))


def _why_none_is_safe(group: TimingGroup, results: Results) -> str:
    if why := why_not_durable(results.targets[group.target]):
        return why
    if all(results.safety.level_of(timings.row) is Level.UNSAFE for timings in group.strategies):
        # Without a journal, a rename over the old file can lose both versions.
        safer = "saver" if results.targets[group.target].journal is False else "durable"
        return f"Every strategy timed here can lose data. Try --strategy {safer}."
    if not all(file.complete for file in results.sources if group.target in file.targets):
        return "The run was cut short, so no strategy is known to be safe."
    return "No strategy was shown to be safe under every fault: see what was not tested."


def _fastest(
    strategies: list[StrategyTimings], measure: Measure, in_turns: bool
) -> FastestStrategy:
    best, *others = sorted(strategies, key=lambda timings: timings.median_s(measure))
    if not others:
        return FastestStrategy(best)
    second = others[0]
    ranking = fair_ranking(*(fair_times(t.measured(measure), in_turns) for t in (second, best)))
    if ranking is Ranking.SLOWER:
        return FastestStrategy(best)
    # The medians and the interval can disagree about which is faster, and then neither is trusted.
    doubt = Ranking.TOO_CLOSE if ranking is Ranking.FASTER else ranking
    return FastestStrategy(best, second, doubt)
