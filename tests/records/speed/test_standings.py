"""Who leads, who ties, and how often a run that looks after every round is wrong."""

import random

import pytest

from durabench.records.speed.fair_times import FairTimes
from durabench.records.speed.intervals import CONFIDENCE, Ranking
from durabench.records.speed.standings import (
    CONFIDENCE_AT_EACH_LOOK,
    FEWEST_TO_DECIDE,
    FIRST_ROUNDS,
    MOST_ROUNDS,
    TIE_MARGIN,
    standing,
)

STEADY, NOISY = (1, 1.02, 0.98, 1.01, 0.99), (1, 1.3, 0.7, 1.2, 0.8)


def times(time_s, jitter=STEADY, busy=False):
    return FairTimes([time_s * factor for factor in jitter], busy=busy)


def doubts(**rivals):
    return standing({"best": times(1), **rivals}, CONFIDENCE_AT_EACH_LOOK).doubts


@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        (times(1.1), None),
        (times(1.01), Ranking.TIED),
        (times(1.01, NOISY), Ranking.TOO_CLOSE),
        (times(1.01, busy=True), Ranking.TOO_CLOSE),
        (times(3, busy=True), Ranking.BUSY_HOST),
        (times(3, STEADY[:FIRST_ROUNDS]), Ranking.TOO_FEW_ROUNDS),
    ],
)
def test_the_runner_up_is_ranked_tied_or_open(rival, expected):
    assert doubts(rival=rival).get("rival") is expected


def test_a_third_is_left_out_only_if_it_is_far_behind():
    assert doubts(second=times(1.1), third=times(2, (1, 1))) == {}
    assert list(doubts(second=times(1.1), third=times(1.3, (1, 1)))) == ["third"]


def test_a_third_that_met_a_busy_disk_stays_in_the_running():
    assert list(doubts(second=times(1.1), third=times(2, (1, 1), busy=True))) == ["third"]


@pytest.mark.parametrize("drift", [1.4, 0.5])
def test_a_third_is_held_against_the_rounds_that_it_shared_with_the_leader(drift):
    for third_s, expected in [(1.6, []), (1.4, ["third"])]:
        best = times(1, (1, 1, drift, drift, drift))
        rivals = {
            "second": times(1.001, (1, 1, drift, drift, drift)),
            "third": times(third_s, (1.01, 1.01)),
        }
        found = standing({"best": best, **rivals}, CONFIDENCE_AT_EACH_LOOK)
        assert [rival for rival in found.doubts if rival != "second"] == expected


def test_the_fewest_rounds_are_the_fewest_that_can_decide():
    for rounds in (FEWEST_TO_DECIDE - 1, FEWEST_TO_DECIDE):
        pair = {name: times(time_s, STEADY[:rounds]) for name, time_s in (("a", 1), ("b", 9))}
        assert bool(standing(pair, CONFIDENCE_AT_EACH_LOOK).open) == (rounds < FEWEST_TO_DECIDE)


def share_of_runs(ending, true_ratio, spread, confidence, runs=1500):
    """Simulate runs that look after each round, and stop as soon as nothing is open."""
    chance, count = random.Random(0), 0
    for _ in range(runs):
        pair = {"a": FairTimes([]), "b": FairTimes([])}
        for _ in range(MOST_ROUNDS):
            pair["a"].samples_s.append(chance.lognormvariate(0, spread))
            pair["b"].samples_s.append(true_ratio * chance.lognormvariate(0, spread))
            if not (found := standing(pair, confidence)).open:
                count += list(found.doubts.values()) == ending
                break
    return count / runs


def test_repeated_looks_rank_equals_in_under_one_run_of_twenty():
    assert share_of_runs([], 1, 0.5, CONFIDENCE_AT_EACH_LOOK) < 1 - CONFIDENCE
    # With the confidence of a single look, they would do so far more often.
    assert share_of_runs([], 1, 0.5, CONFIDENCE) > 2 * (1 - CONFIDENCE)


def test_a_difference_past_the_margin_is_seldom_called_a_tie():
    tie = [Ranking.TIED]
    assert share_of_runs(tie, 1.01 + TIE_MARGIN, 0.1, CONFIDENCE_AT_EACH_LOOK) < 1 - CONFIDENCE
    assert share_of_runs(tie, 1, 0.1, CONFIDENCE_AT_EACH_LOOK) > 0.9
