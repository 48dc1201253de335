"""Sums up the load of all that one run timed, for warnings and for tables of facts."""

from dataclasses import dataclass
from statistics import median
from typing import Self

from durabench.records.results import ResultFile
from durabench.records.speed.busy_rounds import Competitor, competitors, shares
from durabench.report.wording import counted, listed

#: Even a quiet machine has a busy moment, so a run counts as busy only beyond this share of its rounds.
_MOST_BUSY_ROUNDS_IF_QUIET = 0.1


@dataclass(frozen=True)
class LoadSummary:
    """How many of a run's measurements were busy, and with what."""

    #: For each measurement whose load was recorded, the shares that made it busy.
    rounds: list[dict[Competitor, float]]

    @classmethod
    def of(cls, file: ResultFile) -> Self:
        loads = [*(t.load for t in file.timings), *(raw.load for raw in file.baselines)]
        return cls([competitors(load) for load in loads if shares(load)])

    @property
    def busy_rounds(self) -> int:
        return sum(map(bool, self.rounds))

    @property
    def busy(self) -> bool:
        return self.busy_rounds > _MOST_BUSY_ROUNDS_IF_QUIET * len(self.rounds)

    @property
    def causes(self) -> str:
        """A clause that gives each competitor's median share in the rounds that it made busy."""
        causes = [
            competitor.format(median(found))
            for competitor in Competitor
            if (found := [taken[competitor] for taken in self.rounds if competitor in taken])
        ]
        return (
            f"in {self.busy_rounds} of {counted(len(self.rounds), 'measurement')}, {listed(causes)}"
        )

    def __str__(self) -> str:
        if not self.busy_rounds:
            return "quiet" if self.rounds else "not recorded"
        return f"{'busy' if self.busy else 'mostly quiet'}: {self.causes}"
