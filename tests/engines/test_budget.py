"""How a budget is spent on the two kinds of state."""

import time

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Allowance, Budget, Share
from durabench.records.verdicts import Verdict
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
    assert (tried(slow, True, 1), tried(slow, False, 1)) == (1, 1)


def test_a_limit_from_the_user_holds_for_both_kinds_and_lifts_the_usual_number():
    allowance = begun(Budget(states=100), usual_states=10)
    assert (tried(allowance, True, 30), tried(allowance, False, 500)) == (30, 70)
    assert tried(begun(Budget(states=100), required=0.5), True, 500) == 50


def test_after_a_failure_no_more_is_required():
    allowance = begun(Budget.by_default(optional_s=60), usual_states=10)
    assert tried(allowance, True, 500, failed=True) == 11


def test_the_required_states_find_a_pointer_that_gets_ahead_of_many_names(tmp_path):
    subject = StrategySubject(class_spec("s", PointsAtUnflushedNames), bank_spec("mixed", 16384), 1)
    found = findings(subject, tmp_path, budget=Budget.by_default(optional_s=0), until=Verdict.LOST)
    assert verdict(found) is Verdict.LOST
