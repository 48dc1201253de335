"""How a budget is spent on the two kinds of state."""

import math
import time
from dataclasses import replace

import pytest

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Allowance, Budget, Share
from durabench.engines.costs import Cost
from durabench.records.verdicts import Verdict
from durabench.runs.request import Request
from durabench.strategies.user import class_spec
from durabench.subjects.strategy import StrategySubject
from tests.engines.model.subjects import findings
from tests.support.buggy import PointsAtUnflushedNames
from tests.support.searches import verdict


def tried(allowance, required, most, failed=False):
    count = 0
    while count < most and allowance.allows(required):
        allowance.spend(required, failed)
        count += 1
    return count


def begun(budget, **share):
    allowance = Allowance(budget)
    allowance.begin_recording(Share(**share))
    return allowance


def test_required_states_use_up_none_of_what_the_optional_ones_get():
    allowance = begun(Budget.by_default(optional_s=60), usual_states=80)
    assert (tried(allowance, True, 500), tried(allowance, False, 500)) == (500, 80)
    slow = begun(Budget.by_default(optional_s=0.01))
    time.sleep(0.02)
    assert (tried(slow, True, 500), tried(slow, False, 1)) == (500, 1)


def test_a_limit_from_the_user_holds_for_both_kinds_and_lifts_the_usual_number():
    allowance = begun(Budget(states=100), usual_states=10)
    assert (tried(allowance, True, 30), tried(allowance, False, 500)) == (30, 70)
    assert tried(begun(Budget(states=100), required=0.5), True, 500) == 50


def test_after_a_failure_no_more_is_required():
    allowance = begun(Budget.by_default(optional_s=60), usual_states=10)
    assert tried(allowance, True, 500, failed=True) == 11


def test_a_few_states_near_a_failure_are_tried_even_once_the_optional_time_is_spent():
    allowance = begun(Budget.by_default(optional_s=0.3))
    tried(allowance, True, 1000)
    tried(allowance, True, 1, failed=True)
    time.sleep(0.3)
    assert tried(allowance, True, 500) == 8


def test_states_under_way_count_against_the_limits():
    allowance = begun(Budget(states=10))
    tried(allowance, True, 6)
    assert [allowance.allows(True, under_way) for under_way in (3, 4)] == [True, False]


def test_the_required_states_find_a_pointer_that_gets_ahead_of_many_names(tmp_path):
    subject = StrategySubject(class_spec("s", PointsAtUnflushedNames), bank_spec("mixed", 16384), 1)
    found = findings(subject, tmp_path, budget=Budget.by_default(optional_s=0), until=Verdict.LOST)
    assert verdict(found) is Verdict.LOST


def test_only_the_users_limit_on_time_interrupts_a_search():
    assert Request(budget="4s").chosen_budget().interrupt_s == 6
    assert Request(budget="100s").chosen_budget().interrupt_s == 110
    for unlimited in (Request(), Request(budget="0"), Request(max_states=5)):
        assert unlimited.chosen_budget().interrupt_s == math.inf


def test_an_optional_state_is_not_begun_if_it_would_end_too_late():
    for optional_s, expected in ((0.04, 0), (3600, 1)):
        allowance = begun(Budget.by_default(optional_s))
        time.sleep(0.05)
        assert (tried(allowance, True, 1), tried(allowance, False, 1)) == (1, expected)


@pytest.mark.parametrize(
    ("budget", "expected_s"),
    [
        (Budget(), 5 + 20 + 200),
        (Budget.by_default(60), 5 + 20 + 60),
        (Budget.by_default(600), 5 + 20 + 160),
        (Budget.given(4, math.inf), 5 + 8),
        (Budget.given(math.inf, 30), 30),
        (Budget.given(math.inf, 1), 3),
    ],
)
def test_the_expected_time_follows_each_limit(budget, expected_s):
    cost = Cost(recording_s=5, required_states=10, optional_states=100, state_s=2, usual_states=80)
    assert budget.expected_s(cost) == expected_s


def test_the_time_left_is_the_measured_pace_for_the_states_left_within_the_budget():
    allowance = begun(Budget.given(math.inf, 3600))
    time.sleep(0.01)
    tried(allowance, True, 1)
    one_s = allowance.left_s(required=2, optional=0)
    assert one_s >= 0.01
    assert allowance.left_s(required=11, optional=5) == pytest.approx(15 * one_s)
    assert allowance.left_s(required=10**9, optional=0) == pytest.approx(3600 - one_s, abs=1)


def test_a_search_for_one_failure_ends_there_and_is_otherwise_whole():
    budget = replace(Budget.by_default(optional_s=60), one_failure=True)
    assert tried(begun(budget), True, 500, failed=True) == 1
    assert tried(begun(budget), True, 500) == 500
