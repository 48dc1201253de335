"""The seed alone chooses a search's crash states, whichever rank happened to be ahead."""

import random
from dataclasses import replace
from itertools import groupby

from durabench.banks.shapes import bank_spec
from durabench.engines.live.attempt import Attempt, attempt
from durabench.engines.live.error_plan import can_be_failed, plan_errors
from durabench.engines.live.points import cases_of, likeliest_first
from durabench.records.sizes import KIB
from durabench.strategies.registry import resolve
from durabench.strategies.sharded import over_ranks
from durabench.subjects.strategy import StrategySubject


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


def test_the_order_in_which_ranks_make_their_calls_changes_no_plan(tmp_path):
    strategy, bank = resolve("rename+fsync+dirsync"), bank_spec("mixed", 64 * KIB)
    subject = StrategySubject(over_ranks(strategy), bank, hosts=(0, 0))
    calls = attempt(subject, tmp_path, Attempt.run_to_end).passed
    assert {paused.id.rank for paused in calls} == {0, 1}
    chance = random.Random(0)
    for _ in range(5):
        assert plans(raced(calls, chance), seed=0) == plans(calls, seed=0)
    assert plans(calls, seed=1) != plans(calls, seed=0)
