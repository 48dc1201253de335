"""The first failure with each verdict is shrunk to the simplest state that fails in the same way."""

import pytest

from durabench.engines.budget import Budget
from durabench.engines.shrinking import MOST_TRIES
from durabench.records.errors import UntestableError
from durabench.records.verdicts import Verdict
from durabench.system.processes.waits import OutOfTime
from tests.engines.made_up import MadeUp
from tests.support.searches import outcomes, trials

LOST, CORRUPT = Verdict.LOST, Verdict.CORRUPT
#: The plan has states 0 to 5. Those from 100 on are reached only by shrinking.
SMALLER = {1: [100, 101, 102], 2: [110], 3: [120], 102: [103, 104, 105], 104: [106]}
VERDICTS = {1: LOST, 2: LOST, 3: CORRUPT, 101: CORRUPT, 102: LOST, 104: LOST, 105: LOST, 110: LOST}


@pytest.fixture
def engine(tmp_path):
    return MadeUp(tmp_path, states=6, smaller=lambda n: SMALLER.get(n, ()))


def failures(found):
    return [(o.position, o.smallest) for o in outcomes(found) if o.verdict.unsafe]


def test_each_verdict_gets_one_smallest_case_which_is_kept_and_counted(engine, tmp_path):
    found = engine.search(VERDICTS.get)
    assert failures(found) == [(1, False), (104, True), (2, False), (3, True)]
    assert [o.replay for o in outcomes(found) if o.smallest] == [{"state": 104}, {"state": 3}]
    assert {path.name for path in (tmp_path / "kept").iterdir()} == {"1", "104", "3"}
    (trial,) = trials(found)
    assert len(outcomes(found)) == trial.states_tried == trial.states_total == 7
    assert trial.required_tried == trial.required_total == 6


def test_a_search_that_passes_shrinks_nothing(engine):
    assert not any(outcome.smallest for outcome in outcomes(engine.search()))
    assert len(engine.checks()) == 6


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (Budget(fail_fast=True), [(1, False), (104, True)]),
        (Budget(states=3), [(1, False), (104, True)]),
        (Budget(states=2), [(1, True)]),
        (Budget(seconds=0), [(1, True), (2, False)]),
    ],
)
def test_it_keeps_to_the_users_limits(engine, budget, expected):
    assert failures(engine.search(VERDICTS.get, budget)) == expected


def test_an_endless_walk_is_ended(tmp_path):
    found = MadeUp(tmp_path, states=1, smaller=lambda n: [n + 1]).search(lambda n: LOST)
    assert failures(found) == [(0, False), (MOST_TRIES, True)]


@pytest.mark.parametrize("error", [OutOfTime(), UntestableError("No room.", "Make some.")])
@pytest.mark.parametrize(("at", "smallest"), [(100, 1), (103, 102)])
def test_the_smallest_so_far_stands_if_the_walk_is_interrupted(engine, error, at, smallest):
    def verdict_on(n):
        if n == at:
            raise error
        return VERDICTS.get(n)

    found = engine.search(verdict_on, Budget(fail_fast=True))
    assert failures(found)[-1] == (smallest, True)
    assert trials(found)[0].states_tried == len(outcomes(found))
