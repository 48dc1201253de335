"""Each rank gets every kind of case, whichever rank happened to be ahead in the rehearsal."""

import errno
import random
from collections import Counter
from dataclasses import replace
from itertools import groupby

import pytest

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Budget
from durabench.engines.live.attempt import Attempt, attempt
from durabench.engines.live.engine import LiveEngine
from durabench.engines.live.error_plan import can_be_failed, plan_errors
from durabench.engines.live.points import Role, cases_of, likeliest_first
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault, Verdict
from durabench.strategies.user import class_spec
from durabench.subjects.strategy import StrategySubject
from tests.support import buggy
from tests.support.searches import directory, found_by, outcomes, planned


def raced(calls, chance):
    """Return the calls as they arrive if the ranks take other turns within each save."""
    arrived = []
    for _, of_save in groupby(calls, key=lambda paused: paused.save):
        waiting = list(of_save)
        for rank in chance.sample([paused.id.rank for paused in waiting], len(waiting)):
            arrived.append(next(paused for paused in waiting if paused.id.rank == rank))
            waiting.remove(arrived[-1])
    return [replace(paused, position=position) for position, paused in enumerate(arrived)]


def plans(calls, seed):
    cases = cases_of(calls, seed)
    kills = [(case.at.id, case.stands_for_its_run) for case in likeliest_first(cases, seed)]
    errors = plan_errors([case for case in cases if can_be_failed(case.at)], seed)
    return kills, [(error.case.at.id, error.error_number, error.required) for error in errors]


def on_ranks(saver, count):
    return StrategySubject(
        class_spec("saver", saver), bank_spec("mixed", 256 * KIB), hosts=(0,) * count
    )


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """The calls of three ranks that each write a shard, after which rank 0 commits the step."""
    subject = on_ranks(buggy.CommitsAfterAll, 3)
    return attempt(subject, tmp_path_factory.mktemp("ranks"), Attempt.run_to_end).passed


def test_the_order_in_which_ranks_make_their_calls_changes_no_plan(calls):
    chance = random.Random(0)
    for _ in range(5):
        assert plans(raced(calls, chance), seed=0) == plans(calls, seed=0)
    assert plans(calls, seed=1) != plans(calls, seed=0)


@pytest.mark.parametrize("rank", range(3))
def test_a_rank_gets_all_the_required_states_that_it_would_get_alone(calls, rank):
    def required(calls):
        cases = cases_of(calls, seed=0)
        own = {case.at.id for case in cases if case.at.id.rank == rank}
        # The seed chooses which write stands for the middle of a run, and the error for most calls.
        kills = Counter(
            (c.at.save, c.role) for c in cases if c.at.id in own and c.stands_for_its_run
        )
        errors = plan_errors([case for case in cases if can_be_failed(case.at)], seed=0)
        return kills, Counter(
            (error.case.at.id, error.lasting and error.error_number)
            for error in errors
            if error.required and error.case.at.id in own
        )

    kills, errors = required([paused for paused in calls if paused.id.rank == rank])
    assert Role.MIDDLE in {role for _, role in kills}
    assert errno.EDQUOT in {lasting for _, lasting in errors}
    assert required(calls) == (kills, errors)


def test_a_short_write_of_the_commit_is_found_though_only_rank_0_makes_it(tmp_path):
    subject, only_required = on_ranks(buggy.CommitsWithAShortWrite, 2), Budget(optional_s=0)
    search = planned(LiveEngine(), subject, Fault.IO_ERROR, directory(tmp_path), only_required)
    last = outcomes(found_by(search, until=Verdict.LOST))[-1]
    assert last.verdict is Verdict.LOST
    assert "write latest.tmp" in last.point
    assert "cut short" in last.point
