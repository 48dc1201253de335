"""Says which strategy leads on one measure, and what the rounds show about each of its rivals.

An *adaptive* run looks at this after every round, and stops when nothing is open. Each look is another
chance to be wrong, so such a run is held to a higher confidence at each one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Generic, TypeVar

from durabench.records.schema import Run
from durabench.records.speed.fair_times import FairTimes, fair_ranking
from durabench.records.speed.intervals import CONFIDENCE, Ranking, ratio

_Key = TypeVar("_Key")

#: An adaptive run gives every strategy the first number of rounds, and none more than the last.
#: The second is the fewest with which an interval can reach ``CONFIDENCE_AT_EACH_LOOK``.
FIRST_ROUNDS, FEWEST_TO_DECIDE, MOST_ROUNDS = 2, 5, 16
#: Over all the looks up to ``MOST_ROUNDS``, this keeps the chance of a false ranking under 5%.
CONFIDENCE_AT_EACH_LOOK = 0.99
#: Two strategies tie if the interval shows that neither takes this much longer than the other.
TIE_MARGIN = 0.2
#: A strategy is out of the running if its best round took this many times the leader's median.
_FAR_BEHIND = 1.5


@dataclass(frozen=True)
class Standing(Generic[_Key]):
    """The strategy with the lowest median, and its rivals that are not shown to be slower."""

    leader: _Key
    #: What the rounds say of each such rival, the nearest first.
    doubts: dict[_Key, Ranking]

    @property
    def open(self) -> list[_Key]:
        """The rivals that are neither ranked nor shown to tie."""
        return [rival for rival, doubt in self.doubts.items() if doubt is not Ranking.TIED]


def confidence_for(runs: Iterable[Run]) -> float:
    """Return the confidence that a ranking of strategies needs, given the runs that timed them."""
    return CONFIDENCE_AT_EACH_LOOK if any(run.most_rounds for run in runs) else CONFIDENCE


def standing(times: Mapping[_Key, FairTimes], confidence: float) -> Standing[_Key]:
    """The runner-up always needs an interval. The others need one unless they are far behind."""
    leader, *rivals = sorted(times, key=lambda key: times[key].median_s)
    best = times[leader]
    near = rivals[:1] + [rival for rival in rivals[1:] if not _is_far_behind(times[rival], best)]
    found = {rival: _against(times[rival], best, confidence) for rival in near}
    return Standing(leader, {r: why for r, why in found.items() if why is not Ranking.SLOWER})


def _is_far_behind(rival: FairTimes, best: FairTimes) -> bool:
    # The disk's speed drifts, so the rounds that the leader had after the rival's last do not count.
    same_rounds_s = best.samples_s[: len(rival.samples_s)]
    return not rival.busy and min(rival.samples_s) > _FAR_BEHIND * median(same_rounds_s)


def _against(rival: FairTimes, best: FairTimes, confidence: float) -> Ranking:
    ranking = fair_ranking(rival, best, confidence)
    # The medians and the interval can disagree about which is faster, and then neither is trusted.
    if ranking not in (Ranking.TOO_CLOSE, Ranking.FASTER):
        return ranking
    interval = ratio(rival.samples_s, best.samples_s, confidence).interval
    assert interval
    within_margin = max(1 / interval[0], interval[1]) <= 1 + TIE_MARGIN
    return Ranking.TIED if within_margin and not (rival.busy or best.busy) else Ranking.TOO_CLOSE
