"""The rounds of each cell gathered together, and set against the raw speed of their target."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, NamedTuple

from durabench.records.cells import Row
from durabench.records.schema import Baseline, Timing
from durabench.records.sizes import format_size
from durabench.report.analysis.intervals import TICK_S
from durabench.report.load.results import Results

Measure = Literal["stall_s", "ack_s", "durable_s", "restore_s"]


class Setting(NamedTuple):
    """Timings can be ranked only within one of these."""

    target: str
    size_bytes: int
    ranks: int

    @property
    def load(self) -> str:
        return format_size(self.size_bytes) + (f" over {self.ranks} ranks" * (self.ranks > 1))


@dataclass(frozen=True, eq=False)
class StrategyTimings:
    """One strategy in one setting."""

    row: Row
    size_bytes: int
    rounds: list[Timing]

    def samples(self, measure: Measure) -> list[float]:
        return [value for t in self.rounds if (value := getattr(t, measure)) is not None]

    def median_s(self, measure: Measure) -> float:
        return median(self.samples(measure))

    @property
    def restore_s(self) -> float | None:
        return self.median_s("restore_s") if self.samples("restore_s") else None

    @property
    def restore_warm(self) -> bool:
        return any(t.restore_s is not None and not t.restore_cold for t in self.rounds)

    @property
    def lag_s(self) -> float:
        """From the return of ``save`` until the data is safe."""
        return median(max(0.0, t.durable_s - t.stall_s) for t in self.rounds)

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
    def middle_round(self) -> Timing:
        """A real round, whose phases add up, as the medians of phases would not."""
        return sorted(self.rounds, key=lambda t: t.durable_s)[(len(self.rounds) - 1) // 2]


def _peak(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


@dataclass(frozen=True, eq=False)
class TimingGroup:
    """All that was timed in one setting."""

    setting: Setting
    #: The soonest durable first.
    speeds: list[StrategyTimings] = field(default_factory=list)
    #: By I/O mode.
    baselines: dict[str, list[Baseline]] = field(default_factory=dict)

    def raw_samples(self, io_mode: str) -> list[float]:
        return [baseline.write_s + baseline.flush_s for baseline in self.baselines[io_mode]]

    def raw_bytes_per_s(self, io_mode: str) -> float:
        return self.setting.size_bytes / max(median(self.raw_samples(io_mode)), TICK_S)

    def share_of_raw(self, speed: StrategyTimings) -> float | None:
        """Against the faster of the baselines, which is the best known of what the storage can do."""
        best = max(map(self.raw_bytes_per_s, self.baselines), default=0)
        return speed.bytes_per_s / best if best else None


def races(results: Results) -> list[TimingGroup]:
    """Leaves out sustained runs, whose saves follow each other with no pause."""
    found: dict[Setting, TimingGroup] = {}

    def race_of(record: Timing | Baseline) -> TimingGroup:
        setting = Setting(record.target, record.size_bytes, record.ranks)
        return found.setdefault(setting, TimingGroup(setting))

    for speed in sorted(_speeds(results, sustained=False), key=lambda s: s.median_s("durable_s")):
        race_of(speed.rounds[0]).speeds.append(speed)
    for source in results.sources:
        for baseline in source.baselines:
            race_of(baseline).baselines.setdefault(baseline.io_mode, []).append(baseline)
    order = {name: place for place, name in enumerate(results.targets)}
    return sorted(found.values(), key=lambda r: (order[r.setting.target], r.setting))


def sustained_runs(results: Results) -> list[StrategyTimings]:
    """One for each run, since each has its own clock."""
    return [s for source in results.sources for s in _speeds(Results([source]), sustained=True)]


def _speeds(results: Results, sustained: bool) -> list[StrategyTimings]:
    rounds: dict[tuple[Row, int], list[Timing]] = defaultdict(list)
    for source in results.sources:
        for timing in source.timings:
            if (timing.sustained_at_s is not None) == sustained:
                rounds[Row.of(timing), timing.size_bytes].append(timing)
    return [
        StrategyTimings(row, size_bytes, timings) for (row, size_bytes), timings in rounds.items()
    ]
