"""Chooses, among the strategies that are safe on a target, the ones to recommend."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from durabench.records.cells import Level
from durabench.records.targets import why_not_durable
from durabench.report.analysis.intervals import ratio
from durabench.report.analysis.timings import Measure, StrategyTimings, TimingGroup, races
from durabench.report.load.results import Results


@dataclass(frozen=True)
class Pick:
    speed: StrategyTimings
    #: The next best, where the rounds do not show it to be slower, and the reason.
    rival: StrategyTimings | None = None
    doubt: str = ""


@dataclass(frozen=True)
class Choice:
    """The recommendation for one target. Without one, ``obstacle`` says why."""

    race: TimingGroup
    least_stall: Pick | None = None
    soonest_durable: Pick | None = None
    obstacle: str = ""

    @property
    def picked(self) -> list[StrategyTimings]:
        picks = (self.least_stall, self.soonest_durable)
        return list(dict.fromkeys(pick.speed for pick in picks if pick))


class Advice:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.targets = results.targets
        self.safety = results.safety
        self.races = races(results)

    def why_not_durable(self, name: str) -> str:
        return why_not_durable(self.targets[name])

    @cached_property
    def choices(self) -> list[Choice]:
        """For each timed target, one for a single process and one for several ranks.

        Each is from the fullest comparison, and of those the largest.
        """
        by_target: dict[tuple[str, bool], list[Choice]] = defaultdict(list)
        for race in self.races:
            if race.speeds:
                by_target[race.setting.target, race.setting.ranks > 1].append(self._choice(race))
        return [
            max(choices, key=lambda c: (bool(c.picked), len(c.race.speeds), c.race.setting))
            for choices in by_target.values()
        ]

    def _choice(self, race: TimingGroup) -> Choice:
        if safe := [
            speed for speed in race.speeds if self.safety.level_of(speed.row) is Level.SAFE
        ]:
            return Choice(race, _pick(safe, "stall_s"), _pick(safe, "durable_s"))
        return Choice(
            race, obstacle=self.why_not_durable(race.setting.target) or self._obstacle(race)
        )

    def _obstacle(self, race: TimingGroup) -> str:
        if all(self.safety.level_of(speed.row) is Level.UNSAFE for speed in race.speeds):
            return "Every strategy timed here can lose data. Try --strategy durable."
        sources = (s for s in self.results.sources if race.setting.target in s.targets)
        if not all(source.complete for source in sources):
            return "The run was cut short, so no strategy is known to be safe."
        return "No strategy was shown to be safe under all three faults: see what was not tested."


def _pick(speeds: list[StrategyTimings], measure: Measure) -> Pick:
    best, *others = sorted(speeds, key=lambda speed: speed.median_s(measure))
    for rival in others[:1]:
        call = ratio(rival.samples(measure), best.samples(measure)).call
        if call != "slower":
            return Pick(best, rival, call if call != "faster" else "too close to call")
    return Pick(best)
