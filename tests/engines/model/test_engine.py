"""The search: its verdicts on real strategies, its bounds, and its use without privileges."""

import os
import time
from contextlib import closing

import pytest

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Budget
from durabench.engines.model import replay
from durabench.engines.model.engine import ModelEngine
from durabench.engines.model.runs import check_available
from durabench.engines.search import search
from durabench.records.sizes import KIB
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.strategies.registry import resolve
from durabench.subjects.strategy import StrategySubject
from tests.engines.model.subjects import (
    EVERY_STATE,
    PAGE,
    Script,
    as_ordinary_user,
    findings,
    flush,
    put,
    snapshot,
    trial,
)
from tests.support.searches import directory, outcomes, planned, verdict


def saving(name, format_name="torch"):
    return StrategySubject(resolve(name, format_name), bank_spec("mixed", 256 * KIB))


def replacing(*flushes, writes=1):
    def body():
        with open("new", "wb", buffering=0) as file:
            for number in range(writes):
                file.write(bytes([1 + number % 255]) * 2 * PAGE)
        if "file" in flushes:
            flush("new")
        os.rename("new", "f")

    def check(files):
        return files["f"] == b"old" or (
            len(files["f"]) == writes * 2 * PAGE and 0 not in files["f"]
        )

    return Script(body, lambda: put("f", b"old"), check=check)


@pytest.mark.parametrize(
    ("name", "format_name", "fault", "expected"),
    [
        ("overwrite+fsync", "torch", Fault.KILL, Verdict.LOST),
        ("rename", "torch", Fault.KILL, Verdict.INTACT),
        ("rename", "safetensors", Fault.POWER_CUT, Verdict.CORRUPT),
        ("rename", "numpy", Fault.POWER_CUT, Verdict.LOST),
        ("rename+fsync", "torch", Fault.POWER_CUT, Verdict.ROLLED_BACK),
        ("overwrite+fsync+dirsync", "torch", Fault.POWER_CUT, Verdict.CORRUPT),
    ],
)
def test_the_first_few_states_show_the_worst(tmp_path, name, format_name, fault, expected):
    found = findings(saving(name, format_name), tmp_path, fault, budget=Budget(states=6))
    assert verdict(found) is expected


@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("rename+fsync+dirsync", "torch"),
        ("marker+fsync+dirsync", "torch"),
        ("new-file+fsync+dirsync", "numpy"),
        ("durable", "torch"),
    ],
)
def test_safe_strategies_raise_no_alarm(tmp_path, name, format_name):
    found = findings(saving(name, format_name), tmp_path, budget=Budget(states=24))
    assert verdict(found) is Verdict.INTACT
    assert {outcome.acked_step for outcome in outcomes(found)} >= {0, 1, 2}


def test_deleting_with_no_directory_flush_can_lose_every_checkpoint(tmp_path):
    found = findings(saving("new-file+fsync", "numpy"), tmp_path, budget=Budget(states=20))
    assert verdict(found) is Verdict.LOST


def test_a_file_written_under_its_final_name_needs_a_loader_that_checks_it(tmp_path):
    found = findings(saving("new-file+fsync+dirsync"), tmp_path, budget=Budget(states=6))
    failures = [outcome for outcome in outcomes(found) if outcome.verdict.unsafe]
    assert {outcome.verdict for outcome in failures} == {Verdict.CORRUPT}
    assert all("not written" in outcome.point for outcome in failures)


def test_outcomes_have_their_place_on_the_trial(tmp_path):
    counts = []
    found = findings(
        saving("rename+fsync+dirsync"),
        tmp_path,
        budget=Budget(states=6),
        name="7",
        progress=lambda *pair: counts.append(pair),
    )
    events = trial(found).events
    assert counts == [(done, 6) for done in range(7)]
    assert trial(found).states_tried == 6 < trial(found).states_total
    assert [e.action or e.kind for e in events if e.action != "write"][:6] == [
        *("begin", "open", "flush", "rename", "flush", "ack")
    ]
    for outcome in outcomes(found):
        assert (outcome.engine, outcome.fault) == (EngineName.MODEL, Fault.POWER_CUT)
        assert outcome.trial == trial(found).id == "7-model-power-cut"
        acks = [e for e in events if e.kind == "ack" and e.position <= outcome.position]
        assert len(acks) == outcome.acked_step
        assert outcome.replay is None
    assert not list(tmp_path.iterdir())


def test_no_state_is_judged_twice_and_a_whole_search_says_so(tmp_path):
    def with_times(directory):
        files = {".": None} | snapshot(directory)
        return {name: (held, (directory / name).stat().st_mtime_ns) for name, held in files.items()}

    script = replacing()
    script.look, script.check = with_times, None
    found = findings(script, tmp_path, budget=EVERY_STATE)
    distinct = {(output, tuple(sorted(files.items()))) for output, files in script.seen}
    assert len(distinct) == len(script.seen) == trial(found).states_tried
    assert trial(found).states_tried == trial(found).states_total


def test_the_seed_decides_the_states(tmp_path):
    def points(seed):
        found = findings(replacing(writes=20), tmp_path, seed=seed, budget=Budget(states=30))
        return [(outcome.position, outcome.point) for outcome in outcomes(found)]

    assert points(1) == points(1) != points(2)


def test_like_writes_are_one_case_and_changes_of_name_are_not(tmp_path):
    def body():
        script_body()
        for number in range(50):
            os.mkdir(str(number))

    script = replacing("file", writes=300)
    script_body, script.body = script.body, body
    found = findings(script, tmp_path, Fault.KILL, budget=Budget.by_default(optional_s=0))
    assert trial(found).states_tried < 70 < 150 < trial(found).states_same
    assert {len(files) for _, files in script.seen} == set(range(1, 52))


def test_a_short_time_budget_still_finds_a_loss(tmp_path):
    script = replacing(writes=20)
    script.look = lambda path: time.sleep(0.01) or snapshot(path)
    found = findings(script, tmp_path, budget=Budget(seconds=0))
    assert verdict(found) is Verdict.FAILED
    assert trial(found).states_tried < 10


def test_one_unflushed_file_among_many_is_found(tmp_path):
    def body(forgotten):
        os.mkdir("new")
        for number in range(60):
            put(f"new/{number}", b"data", sync=number != forgotten)
        flush("new")
        os.rename("new", "d")

    def check(files):
        return "d" not in files or list(files.values()).count(b"data") == 60

    for forgotten, expected in ((17, Verdict.FAILED), (None, Verdict.INTACT)):
        script = Script(lambda forgotten=forgotten: body(forgotten), check=check)
        assert verdict(findings(script, tmp_path, budget=Budget(states=12))) is expected


def test_stopping_early_leaves_nothing(tmp_path):
    with closing(
        search(planned(ModelEngine(), replacing(), Fault.POWER_CUT, directory(tmp_path)))
    ) as found:
        next(found)
        assert list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())


def test_needs_no_privileges(tmp_path):
    def attempt(folder):
        check_available()
        unsafe = findings(replacing(), folder, recordings=folder / "kept")
        failure = next(outcome for outcome in outcomes(unsafe) if outcome.verdict.unsafe)
        with replay.rebuilt(failure, folder / "kept", folder) as state:
            assert not replacing().check(snapshot(state.directory))
        few = Budget(states=5)
        real = [findings(saving(n), folder, budget=few) for n in ("rename+fsync", "durable")]
        return [verdict(found) for found in (unsafe, findings(replacing("file"), folder), *real)]

    # The interpreter may lie where that user cannot read, so a first go does all the importing.
    expected = [Verdict.FAILED, Verdict.INTACT, Verdict.ROLLED_BACK, Verdict.INTACT]
    assert attempt(tmp_path) == expected
    assert as_ordinary_user(attempt) == expected
