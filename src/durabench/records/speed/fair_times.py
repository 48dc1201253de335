"""Ranks two sets of times so that a busy host is not taken for slow storage or slow code.

Other work can only slow a round. So a set is called slower only if it was quiet, while a set that is
faster in spite of other work is faster all the same.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from durabench.records.host_load import HostLoad
from durabench.records.results import ResultFile
from durabench.records.speed.busy_rounds import Competitor, competitors
from durabench.records.speed.intervals import CONFIDENCE, FEWEST_ROUNDS, Ranking, ratio

#: A ranking needs nearly all rounds of a set to agree, so this share of busy ones cannot decide it.
_HARMLESS_BUSY_SHARE = 0.25

#: One round's time in seconds, and the machine's load meanwhile.
Measured = tuple[float, HostLoad | None]


@dataclass(frozen=True)
class FairTimes:
    """The times of one side of a comparison."""

    samples_s: list[float]
    #: How many busy rounds are not among the samples.
    left_out: int = 0
    #: Too few rounds were quiet to go by, so the samples include busy ones and may be too long.
    busy: bool = False

    @property
    def median_s(self) -> float:
        return median(self.samples_s)


def taken_in_turns(files: Iterable[ResultFile]) -> bool:
    """Whether the files are all one run that shuffled its strategies and targets in every round."""
    commands = {os.path.realpath(file.path): file.run.command for file in files}
    return list(commands.values()) == ["run"]


def fair_times(rounds: Sequence[Measured], in_turns: bool) -> FairTimes:
    """Keep the quiet rounds if they are enough for an interval, and otherwise keep all.

    Sets that were taken ``in_turns`` met the same busy processors, so only a busy disk counts there.
    """
    unfair = {Competitor.DISK_USERS} if in_turns else set(Competitor)
    quiet_s = [time_s for time_s, load in rounds if unfair.isdisjoint(competitors(load))]
    busy = len(rounds) - len(quiet_s)
    if len(quiet_s) >= FEWEST_ROUNDS:
        return FairTimes(quiet_s, left_out=busy)
    all_s = [time_s for time_s, _ in rounds]
    return FairTimes(all_s, busy=busy > _HARMLESS_BUSY_SHARE * len(rounds))


def fair_ranking(new: FairTimes, old: FairTimes, confidence: float = CONFIDENCE) -> Ranking:
    """Say what ``new`` is against ``old``, unless other work could be the reason."""
    ranking = ratio(new.samples_s, old.samples_s, confidence).ranking
    slower = {Ranking.SLOWER: new, Ranking.FASTER: old}.get(ranking)
    return Ranking.BUSY_HOST if slower and slower.busy else ranking
