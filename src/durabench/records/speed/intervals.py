"""The ratio of two sets of times, with a confidence interval that assumes no distribution.

The estimate is Hodges and Lehmann's, on a log scale: the median of all the pairwise ratios. The interval
inverts the Mann-Whitney test. Unlike a bootstrap, it keeps its confidence with few rounds and with ties.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache

from durabench.records.digits import three_digits

CONFIDENCE = 0.95
#: With this many rounds on each side, an interval can reach that confidence.
FEWEST_ROUNDS = 4
#: A time of zero is raised to this, so that it can be divided by and drawn on a log scale.
TICK_S = 1e-9
#: With more pairs of samples, the exact distribution is slow to count and the normal one is close to it.
_MOST_EXACT_PAIRS = 2500
_MOST_SAMPLES = 500
#: Two decimal places would leave a smaller ratio with only one significant digit, or none.
_SMALL_RATIO = 0.1


class Ranking(StrEnum):
    """What the interval shows about the new times against the old. A report shows the values."""

    FASTER = "faster"
    SLOWER = "slower"
    TOO_CLOSE = "too close to call"
    #: The interval lies within a margin of no difference. Only a standing of strategies says this.
    TIED = "tied"
    TOO_FEW_ROUNDS = "too few rounds"
    #: The interval shows a difference, but other work competed with the slower side.
    BUSY_HOST = "unclear: busy host"


@dataclass(frozen=True)
class Ratio:
    """How many times as long one set of times took as another."""

    estimate: float
    #: ``None`` when there are too few rounds for any interval to reach the confidence.
    interval: tuple[float, float] | None

    @property
    def ranking(self) -> Ranking:
        if self.interval is None:
            return Ranking.TOO_FEW_ROUNDS
        low, high = self.interval
        if low > 1:
            return Ranking.SLOWER
        return Ranking.FASTER if high < 1 else Ranking.TOO_CLOSE

    def __str__(self) -> str:
        bounds = " to ".join(map(_factor, self.interval or ()))
        return f"{_factor(self.estimate)}x" + (f" ({bounds})" if bounds else "")


def _factor(value: float) -> str:
    return f"{value:.2g}" if value < _SMALL_RATIO else three_digits(value)


def ratio(new_s: Sequence[float], old_s: Sequence[float], confidence: float = CONFIDENCE) -> Ratio:
    """Return how many times as long ``new_s`` took as ``old_s``."""
    new_s, old_s = _thinned(new_s), _thinned(old_s)
    pairs = sorted(new / old for new in new_s for old in old_s)
    estimate = math.sqrt(statistics.median_low(pairs)) * math.sqrt(statistics.median_high(pairs))
    k = _critical_count(len(new_s), len(old_s), confidence)
    return Ratio(estimate, (pairs[k - 1], pairs[-k]) if k else None)


def _thinned(times_s: Sequence[float]) -> list[float]:
    """Keep evenly spaced samples, to limit the number of pairs. This can only widen the interval."""
    stride = math.ceil(len(times_s) / _MOST_SAMPLES)
    return [max(time_s, TICK_S) for time_s in sorted(times_s)[stride // 2 :: stride]]


@cache
def _critical_count(m: int, n: int, confidence: float) -> int:
    """Return the largest k for which P(U < k) fits in one tail of the confidence interval.

    U is Mann and Whitney's statistic for samples of sizes m and n. The interval runs from the k-th
    smallest pairwise ratio to the k-th largest.
    """
    tail = (1 - confidence) / 2
    if m * n > _MOST_EXACT_PAIRS:
        # These are the textbook mean and variance of U, and the half is the continuity correction.
        normal = statistics.NormalDist(m * n / 2, math.sqrt(m * n * (m + n + 1) / 12))
        return math.floor(normal.inv_cdf(tail) + 0.5)
    # The number of orderings that give each U is a coefficient of the Gaussian binomial (m + n choose m).
    ways = [1] + [0] * (m * n)
    for i in range(1, m + 1):
        for u in range(m * n, n + i - 1, -1):
            ways[u] -= ways[u - n - i]
        for u in range(i, m * n + 1):
            ways[u] += ways[u - i]
    return sum(total <= tail * math.comb(m + n, m) for total in itertools.accumulate(ways))
