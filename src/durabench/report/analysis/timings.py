"""Groups the timed saves so that they can be ranked, and sets them against the target's raw speed.

A *round* is one timed save of a strategy. A *baseline*, or raw write, is the same number of bytes written
and flushed with no serializer.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from durabench.records.cells import Row
from durabench.records.results import ResultFile
from durabench.records.schema import Baseline, Timing
from durabench.records.sizes import format_size
from durabench.records.speed.fair_times import Measured
from durabench.records.speed.intervals import TICK_S
from durabench.report.load.results import Results

#: The name of a field of ``Timing`` by which strategies can be ranked.
Measure = Literal["stall_s", "durable_s", "at_server_s", "restore_s"]

#: A save counts as blocking if it is acknowledged within this long after ``save`` returns.
_BLOCKING_WITHIN_S = 1e-3


@dataclass(frozen=True, eq=False)
class StrategyTimings:
    """The rounds of one strategy on one target, with one size of bank and one number of ranks."""

    row: Row
    size_bytes: int
    rounds: list[Timing]

    def measured(self, measure: Measure) -> list[Measured]:
        return [(value, t.load) for t in self.rounds if (value := getattr(t, measure)) is not None]

    def samples(self, measure: Measure) -> list[float]:
        return [time_s for time_s, _ in self.measured(measure)]

    def median_s(self, measure: Measure) -> float:
        return median(self.samples(measure))

    @property
    def restore_s(self) -> float | None:
        return self.median_s("restore_s") if self.samples("restore_s") else None

    @property
    def at_server_s(self) -> float | None:
        """It is unknown unless every round's checkpoint was seen to arrive."""
        known = all(t.at_server_s is not None for t in self.rounds)
        return self.median_s("at_server_s") if known else None

    @property
    def restore_warm(self) -> bool:
        """Whether any restore may have read its files from the page cache."""
        return any(t.restore_s is not None and not t.restore_cold for t in self.rounds)

    @property
    def lag_s(self) -> float:
        """The median time from the return of ``save`` until the data is flushed, and at any server."""
        ends_s = ((t.stall_s, max(t.durable_s, t.at_server_s or 0)) for t in self.rounds)
        return median(max(0.0, end_s - stall_s) for stall_s, end_s in ends_s)

    @property
    def blocking(self) -> bool:
        """Whether every save was acknowledged as it returned, with no work left in the background."""
        return all(t.ack_s - t.stall_s < _BLOCKING_WITHIN_S for t in self.rounds)

    @property
    def bytes_per_s(self) -> float:
        return self.size_bytes / max(self.median_s("durable_s"), TICK_S)

    @property
    def extra_memory_bytes(self) -> int | None:
        return _peak(t.extra_memory_bytes for t in self.rounds)

    @property
    def peak_disk_bytes(self) -> int | None:
        return _peak(t.peak_disk_bytes for t in self.rounds)

    @property
    def median_round(self) -> Timing:
        """The round with the median time. Its phases add up, whereas their medians would not."""
        return sorted(self.rounds, key=lambda t: t.durable_s)[(len(self.rounds) - 1) // 2]


def measure_of_arrival(strategies: Iterable[StrategyTimings]) -> Measure:
    """Return the measure by which these are ranked: the time to the server, if all have one."""
    known = all(timings.at_server_s is not None for timings in strategies)
    return "at_server_s" if known else "durable_s"


def _peak(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


@dataclass(frozen=True, eq=False)
class TimingGroup:
    """All that was timed on one target, with one size of bank and one number of ranks.

    Strategies can be ranked against each other only within one group.
    """

    target: str
    size_bytes: int
    ranks: int
    #: The strategy that is durable, or at the server, soonest comes first.
    strategies: list[StrategyTimings] = field(default_factory=list)
    #: The raw writes, by their I/O mode.
    baselines: dict[str, list[Baseline]] = field(default_factory=dict)

    @property
    def size_label(self) -> str:
        """The size and ranks in words, such as "2 GiB over 4 ranks"."""
        size = format_size(self.size_bytes)
        return f"{size} over {self.ranks} ranks" if self.ranks > 1 else size

    def raw_measured(self, io_mode: str) -> list[Measured]:
        return [(raw.write_s + raw.flush_s, raw.load) for raw in self.baselines[io_mode]]

    def raw_samples(self, io_mode: str) -> list[float]:
        return [time_s for time_s, _ in self.raw_measured(io_mode)]

    def raw_bytes_per_s(self, io_mode: str) -> float:
        return self.size_bytes / max(median(self.raw_samples(io_mode)), TICK_S)

    def share_of_raw(self, timings: StrategyTimings) -> float | None:
        """Return a strategy's speed as a share of the fastest raw write's, if there was one."""
        best = max(map(self.raw_bytes_per_s, self.baselines), default=0)
        return timings.bytes_per_s / best if best else None


def timing_groups(results: Results) -> list[TimingGroup]:
    """Return the groups by target, then size, then ranks.

    Sustained runs are left out, because their saves follow each other with no pause.
    """
    groups: dict[tuple[str, int, int], TimingGroup] = {}

    def group_of(record: Timing | Baseline) -> TimingGroup:
        key = record.target, record.size_bytes, record.ranks
        return groups.setdefault(key, TimingGroup(*key))

    strategies = _by_strategy(results.sources, sustained=False)
    for timings in sorted(strategies, key=lambda t: t.at_server_s or t.median_s("durable_s")):
        group_of(timings.rounds[0]).strategies.append(timings)
    for file in results.sources:
        for baseline in file.baselines:
            group_of(baseline).baselines.setdefault(baseline.io_mode, []).append(baseline)
    order = list(results.targets)
    return sorted(groups.values(), key=lambda g: (order.index(g.target), g.size_bytes, g.ranks))


def timed_strategies(results: Results) -> list[StrategyTimings]:
    """Return the strategies of every group, in the order of the groups."""
    return [timings for group in timing_groups(results) for timings in group.strategies]


def sustained_runs(results: Results) -> list[StrategyTimings]:
    """Return the sustained runs. Those of different files stay apart, as each has its own clock."""
    return [run for file in results.sources for run in _by_strategy([file], sustained=True)]


def _by_strategy(files: Sequence[ResultFile], sustained: bool) -> list[StrategyTimings]:
    rounds: dict[tuple[Row, int], list[Timing]] = defaultdict(list)
    for file in files:
        for timing in file.timings:
            if (timing.sustained_at_s is not None) == sustained:
                rounds[Row.of(timing), timing.size_bytes].append(timing)
    return [StrategyTimings(row, size_bytes, found) for (row, size_bytes), found in rounds.items()]
