"""The ratio of two sets of times, with a confidence interval that assumes no distribution.

The estimate is Hodges and Lehmann's, on a log scale: the median of all the pairwise ratios. The interval
inverts the Mann-Whitney test. Unlike a bootstrap, it keeps its confidence with few rounds and with ties.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from durabench.report.wording import figure

CONFIDENCE = 0.95
#: A clock can read zero, and a ratio cannot divide by it.
TICK_S = 1e-9
_MOST_EXACT_PAIRS = 2500
_MOST_SAMPLES = 500


@dataclass(frozen=True)
class Ratio:
    estimate: float
    #: ``None`` when there are too few rounds for any interval to reach the confidence.
    interval: tuple[float, float] | None

    @property
    def call(self) -> str:
        if self.interval is None:
            return "too few rounds"
        low, high = self.interval
        return "slower" if low > 1 else "faster" if high < 1 else "too close to call"

    def __str__(self) -> str:
        bounds = " to ".join(map(_times, self.interval or ()))
        return f"{_times(self.estimate)}x" + (f" ({bounds})" if bounds else "")


def _times(value: float) -> str:
    return f"{value:.2g}" if value < 0.1 else figure(value)


def ratio(new_s: Sequence[float], old_s: Sequence[float]) -> Ratio:
    """How many times as long ``new_s`` took."""
    news, olds = _thinned(new_s), _thinned(old_s)
    pairs = sorted(new / old for new in news for old in olds)
    estimate = math.sqrt(statistics.median_low(pairs)) * math.sqrt(statistics.median_high(pairs))
    depth = _depth(len(news), len(olds))
    return Ratio(estimate, (pairs[depth - 1], pairs[-depth]) if depth else None)


def _thinned(times_s: Sequence[float]) -> list[float]:
    """Bounds the number of pairs. Fewer samples can only widen the interval."""
    stride = math.ceil(len(times_s) / _MOST_SAMPLES)
    return [max(time_s, TICK_S) for time_s in sorted(times_s)[stride // 2 :: stride]]


@cache
def _depth(m: int, n: int) -> int:
    """The largest k for which P(U < k) fits in one tail, where U is Mann and Whitney's."""
    tail = (1 - CONFIDENCE) / 2
    if m * n > _MOST_EXACT_PAIRS:
        spread = statistics.NormalDist(m * n / 2, math.sqrt(m * n * (m + n + 1) / 12))
        return math.floor(spread.inv_cdf(tail) + 0.5)
    # The ways to get each U are the coefficients of the Gaussian binomial (m + n choose m).
    ways = [1] + [0] * (m * n)
    for i in range(1, m + 1):
        for u in range(m * n, n + i - 1, -1):
            ways[u] -= ways[u - n - i]
        for u in range(i, m * n + 1):
            ways[u] += ways[u - i]
    return sum(total <= tail * math.comb(m + n, m) for total in itertools.accumulate(ways))
