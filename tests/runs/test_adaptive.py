"""Where a run spends its rounds and its crash states."""

import os
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from durabench.records.cells import Level
from durabench.records.results import ResultFile
from durabench.records.safety import assess
from durabench.records.speed.standings import FEWEST_TO_DECIDE, FIRST_ROUNDS, MOST_ROUNDS
from durabench.records.verdicts import Fault
from durabench.report.analysis.recommendations import recommend
from durabench.runs import forecast, round_budget
from durabench.runs.calibration import calibrated
from durabench.runs.contest import contest, eligible
from durabench.runs.execute import execute
from durabench.runs.planning import plan_run
from durabench.runs.policy import searches_for
from durabench.runs.request import Request
from durabench.runs.turns import TurnCost
from tests.report.canned import DISK, crashed, crashed_on_a_mount, loaded, mount, timings

NOISY = (1, 1.3, 0.7, 1.2, 0.8)


def undecided(folder, *records):
    results = loaded(folder, [DISK, *records])
    found = contest(results.sources[0].timings, partial(eligible, safety=results.safety))
    return {row.strategy for row in found.undecided}


def test_rounds_go_only_to_safe_strategies_that_are_not_yet_ranked(tmp_path):
    others = [*timings("unsafe", 0.5, jitter=(1, 1)), *crashed("unsafe", power_cut="lost")]
    others += [*timings("unknown", 0.5, jitter=(1, 1)), *crashed("unknown", kill=None)]
    others += [*timings("slow", 9, jitter=(1, 1)), *crashed("slow"), *crashed("a"), *crashed("b")]
    for rival_s, jitter, expected in [
        (3, (1, 1), {"a", "b"}),
        (1.1, NOISY, {"a", "b"}),
        (3, NOISY, set()),
        (1, (1, 1.01, 1.02, 1.03, 1.04), set()),
    ]:
        pair = [*timings("a", 1, jitter=jitter), *timings("b", rival_s, jitter=jitter)]
        assert undecided(tmp_path, *others, *pair) == expected


def test_on_a_mount_the_rounds_go_to_those_that_a_power_cut_did_not_harm(tmp_path):
    target = mount()
    records = [target, *timings("careful", 9, target=target, jitter=(1, 1))]
    records += crashed_on_a_mount("careful", target, link_loss=None)
    for name in ("fast", "fast too"):
        records += timings(name, 1, target=target, jitter=(1, 1))
        records += crashed_on_a_mount(name, target, power_cut="lost", link_loss=None)
    results = loaded(tmp_path, records)
    found = contest(results.sources[0].timings, partial(eligible, safety=results.safety))
    (recommendation,) = recommend(results)
    assert recommendation.limited
    assert found.leaders == found.undecided == {one.row for one in recommendation.recommended}
    assert {row.strategy for row in found.leaders} == {"careful"}


def test_a_lone_strategy_gets_enough_rounds_to_be_compared_even_if_it_is_unsafe(tmp_path):
    lost = crashed("x", kill="lost")
    assert undecided(tmp_path, *timings("x", 1, jitter=(1, 1)), *lost) == {"x"}
    assert undecided(tmp_path, *timings("x", 1), *lost) == set()


def planned(folder, *strategies, **flags):
    (folder / "target").mkdir(exist_ok=True)
    sizes = {"size": "256KiB", "crash_size": "16KiB"}
    return plan_run(Request([str(folder / "target")], strategies=strategies, **sizes | flags))


def test_set_rounds_and_limits_keep_their_meaning(tmp_path):
    default = planned(tmp_path, "rename")
    assert (default.header().most_rounds, default.searches.budget.one_failure) == (
        MOST_ROUNDS,
        True,
    )
    (tmp_path / "mine.toml").write_text('size = "1MiB"')
    mine = {"workload": str(tmp_path / "mine.toml")}
    for flags, rounds in [({"rounds": 7}, 7), ({"workload": "quick"}, 4), (mine, 3)]:
        plan = planned(tmp_path, "rename", **flags)
        assert (plan.header().rounds, plan.header().most_rounds) == (rounds, 0)
        assert not plan.searches.budget.one_failure
    assert not planned(tmp_path, "rename", budget="0").searches.budget.one_failure


def test_the_budget_grows_with_what_is_timed(tmp_path):
    plan = planned(tmp_path, "rename")
    assert round_budget.affords(plan, TurnCost(whole_s=300, timed_s=100))
    assert not round_budget.affords(plan, TurnCost(whole_s=300, timed_s=80))


def carried_out(plan, folder):
    execute(plan, folder / "result.jsonl")
    assert os.listdir(folder / "target") == []
    return ResultFile.read(folder / "result.jsonl")


def test_an_unsafe_strategy_gets_few_rounds_and_one_failure(tmp_path):
    plan = planned(tmp_path, "overwrite", "rename+fsync+dirsync", faults=["kill"])
    plan = replace(
        plan, searches=replace(plan.searches, budget=replace(plan.searches.budget, optional_s=0))
    )
    result = carried_out(plan, tmp_path)
    rounds = Counter(timing.strategy for timing in result.timings)
    assert rounds == {"overwrite": FIRST_ROUNDS, "rename+fsync+dirsync": FEWEST_TO_DECIDE}
    # A failure is followed by the smallest one like it.
    assert len([o for o in result.outcomes if o.verdict.unsafe and not o.smallest]) <= 1
    levels = {c.row.strategy: c.level for c in assess([result]).cells if c.fault is Fault.KILL}
    assert levels == {"overwrite": Level.UNSAFE, "rename+fsync+dirsync": Level.SAFE}
    full_size = [o for o in result.outcomes if o.size_bytes == plan.bank.size_bytes]
    assert {o.strategy for o in full_size if o.fault is Fault.KILL} == {"rename+fsync+dirsync"}
    assert [c.row.strategy for c in assess([result]).cells if c.may_be_worse] == ["overwrite"]


def test_a_run_records_the_flags_that_would_repeat_its_searches(tmp_path):
    flags = {"seed": 0, "timeout": "90s", "faults": ["kill", "io-error"]}
    words = " ".join(planned(tmp_path, "rename", **flags).header().flags)
    for expected in ("--seed 0", "--timeout 90s", "--fault kill --fault io-error", "--size"):
        assert expected in words


@pytest.mark.parametrize(("name", "goes_on"), [("overwrite", True), ("rename", False)])
def test_only_plain_torch_save_has_its_power_cuts_searched_for_the_worst(tmp_path, name, goes_on):
    plan = planned(tmp_path, name)
    (candidate,) = plan.candidates
    searches, _ = searches_for(Fault.POWER_CUT, candidate, candidate.storage, plan.searches)
    assert {search.budget.one_failure for search in searches} == {not goes_on}


def test_a_search_that_the_budget_leaves_out_is_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(round_budget, "_SEARCHES_S", -1000)
    plan = planned(tmp_path, "overwrite", "rename", faults=["kill", "io-error"])
    # Called proven, it is put off once it has failed, as a rename is on a disk with no journal.
    overwrite, _ = plan.candidates
    overwrite = replace(overwrite, strategy=replace(overwrite.strategy, proven=True))
    result = carried_out(replace(plan, candidates=(overwrite,)), tmp_path)
    assert len(result.timings) == FEWEST_TO_DECIDE
    (cell,) = (cell for cell in assess([result]).cells if cell.fault is Fault.IO_ERROR)
    assert cell.level is Level.UNKNOWN
    assert "budget ended" in cell.gaps[0].message
    assert "--strategy overwrite --fault io-error" in cell.gaps[0].command


def test_the_first_estimate_follows_a_trial_write(tmp_path):
    assert not calibrated(planned(tmp_path, "rename")).raw_bytes_per_s
    plan = calibrated(planned(tmp_path, "rename", size="512MiB", rounds=2, faults=["none"]))
    assert os.listdir(tmp_path / "target") == []
    (directory,) = plan.raw_bytes_per_s
    # At a megabyte a second, the two timed saves alone take this long.
    slow = replace(plan, raw_bytes_per_s={directory: 1e6})
    assert forecast.plan_s(plan) < 2 * plan.bank.size_bytes / 1e6 < forecast.plan_s(slow)
