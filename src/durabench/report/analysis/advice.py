"""Which strategies are safe on a target, and which of those to recommend.

Whatever is in doubt counts against a strategy: a false "safe" is the worst thing a report can say.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from durabench.records.targets import recovers_alike, why_not_durable
from durabench.records.verdicts import Fault, Verdict
from durabench.report.analysis.grid import FEW_STATES, Finding, Grid, Row
from durabench.report.analysis.intervals import ratio
from durabench.report.analysis.timings import Measure, StrategyTimings, TimingGroup, races
from durabench.report.load.results import Results

FAULTS = (Fault.KILL, Fault.IO_ERROR, Fault.POWER_CUT)
Safety = Literal["safe", "unsafe", "unknown"]
#: Built-in code that flushes all it must, and is searched in depth by durabench's own tests. A small
#: sample is enough to check it against a target, but not to clear any other code.
_SOUND_BY_DESIGN = re.compile(
    r"(durable|(rename|marker)\+fsync\+dirsync)(\+async)?|saver|model-loader|snapshot"
)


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
        self.grid = Grid(results)
        self.races = races(results)
        self._rows_by_code: dict[tuple[object, ...], list[Row]] = defaultdict(list)
        for row in self.grid.rows:
            self._rows_by_code[row[1:]].append(row)

    def _elsewhere(self, row: Row, fault: Fault) -> list[Finding]:
        """What the same code did on the other targets."""
        others = (other for other in self._rows_by_code[row[1:]] if other != row)
        return [self.grid.finding(other, fault) for other in others]

    def evidence(self, row: Row, fault: Fault) -> Finding:
        """The cell's finding. Power cuts may come from an image, in the same run, of a like mount."""
        own = self.grid.finding(row, fault)
        target = self.targets[row.target]
        if fault is not Fault.POWER_CUT or own.searches or target.volatile:
            return own
        images = dict.fromkeys(
            name
            for source in self.results.sources
            if row.target in source.targets
            for name, other in source.targets.items()
            if other.image and recovers_alike(target, other)
        )
        twins = (self.grid.finding(row._replace(target=name), fault) for name in images)
        return Finding(row, fault, [search for twin in twins for search in twin.searches])

    def control(self, row: Row) -> Finding:
        """Failing with no fault is the code's doing, so it counts on every target."""
        own = self.grid.finding(row, Fault.NONE).searches
        others = [c for c in self._elsewhere(row, Fault.NONE) if c.verdict.tested]
        borrowed = [s for c in others if c.verdict.unsafe or not own for s in c.searches]
        return Finding(row, Fault.NONE, own + borrowed)

    def doubt(self, finding: Finding) -> str:
        """Why a pass of a fault does not make its strategy safe, if it does not."""
        row, fault = finding.row, finding.fault
        if finding.verdict is not Verdict.INTACT or fault is Fault.NONE:
            return ""
        failed = [f.row.target for f in self._elsewhere(row, fault) if f.verdict.unsafe]
        if fault is Fault.POWER_CUT:
            # No two searches see the same block writes, so even a full one cannot overrule a loss.
            here = self.targets[row.target]
            if alike := [name for name in failed if recovers_alike(here, self.targets[name])]:
                return f"A pass here, but a failure on {alike[0]}, which is mounted alike."
        elif failed and finding.sampled:
            return f"A sample passed here, but it failed on {failed[0]}. Try --budget 0."
        if (
            fault is Fault.POWER_CUT
            and row.strategy.startswith("new-file")
            and row.format != "numpy"
        ):
            return "A hole in its newest file would load unnoticed. Use marker, or --format numpy."
        if finding.thin and not _SOUND_BY_DESIGN.fullmatch(row.strategy):
            return f"Under {FEW_STATES} states are too few to show it safe. Raise --budget."
        return ""

    def safety(self, row: Row) -> Safety:
        findings = [self.control(row), *(self.evidence(row, fault) for fault in FAULTS)]
        if self.forgets(row.target) or any(finding.verdict.unsafe for finding in findings):
            return "unsafe"
        # A run that was cut short may have had further searches of the same fault still to come.
        finished = all(
            finding.verdict is Verdict.INTACT
            and any(search.source.complete for search in finding.searches)
            and not self.doubt(finding)
            for finding in findings
        )
        return "safe" if finished else "unknown"

    def forgets(self, name: str) -> str:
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
        if safe := [speed for speed in race.speeds if self.safety(speed.row) == "safe"]:
            return Choice(race, _pick(safe, "stall_s"), _pick(safe, "durable_s"))
        return Choice(race, obstacle=self.forgets(race.setting.target) or self._obstacle(race))

    def _obstacle(self, race: TimingGroup) -> str:
        if all(self.safety(speed.row) == "unsafe" for speed in race.speeds):
            return "Every strategy timed here can lose data. Try --strategy durable."
        sources = (s for s in self.results.sources if race.setting.target in s.targets)
        if not all(source.complete for source in sources):
            return "The run was cut short, so no strategy is known to be safe."
        return "No strategy was shown to be intact under all three faults: see what was not tested."


def _pick(speeds: list[StrategyTimings], measure: Measure) -> Pick:
    best, *others = sorted(speeds, key=lambda speed: speed.median_s(measure))
    for rival in others[:1]:
        call = ratio(rival.samples(measure), best.samples(measure)).call
        if call != "slower":
            return Pick(best, rival, call if call != "faster" else "too close to call")
    return Pick(best)
