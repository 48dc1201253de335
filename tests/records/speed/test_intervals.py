import random

import pytest
from scipy.stats import mannwhitneyu

from durabench.records.speed.intervals import ratio


def noisy(generator, median_s, rounds):
    return [median_s * generator.lognormvariate(0, 0.2) for _ in range(rounds)]


@pytest.mark.parametrize(("m", "n"), [(4, 4), (3, 5), (5, 5), (7, 12), (30, 30), (60, 70)])
def test_the_interval_ends_where_scipys_test_starts_to_reject(m, n):
    generator = random.Random(m)
    new_s, old_s = noisy(generator, 2, m), noisy(generator, 1, n)
    low, high = ratio(new_s, old_s).interval

    def rejects(factor):
        method = "exact" if m * n <= 2500 else "asymptotic"
        return mannwhitneyu([t / factor for t in new_s], old_s, method=method).pvalue <= 0.05

    nudge = 1 + 1e-9
    assert [rejects(f) for f in (low / nudge, low * nudge, high / nudge, high * nudge)] == [
        True, False, False, True,
    ]  # fmt: skip


def test_the_interval_holds_the_true_ratio_as_often_as_it_says():
    generator = random.Random(0)
    intervals = [
        ratio(noisy(generator, 3, 5), noisy(generator, 2, 5)).interval for _ in range(2000)
    ]
    assert 0.95 <= sum(low <= 1.5 <= high for low, high in intervals) / 2000 < 0.99


@pytest.mark.parametrize(
    ("new_s", "old_s", "ranking"),
    [
        ([9, 9, 9], [1, 1, 1], "too few rounds"),
        ([9], [1] * 5, "too few rounds"),
        ([9] * 4, [1] * 4, "slower"),
        ([1] * 4, [9] * 4, "faster"),
        ([1] * 5, [1] * 5, "too close to call"),
        ([0] * 5, [0] * 5, "too close to call"),
        ([1, 2, 3, 4, 500], [1, 2, 3, 4, 5], "too close to call"),
        ([2] * 5000, [1] * 5000, "slower"),
    ],
)
def test_rankings(new_s, old_s, ranking):
    assert ratio(new_s, old_s).ranking == ranking
