"""What the required states alone must show, each beside a correct writer that they must pass."""

import os
from dataclasses import replace

import pytest

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Budget
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault, Verdict
from durabench.strategies.registry import resolve
from durabench.subjects.strategy import StrategySubject
from durabench.subjects.subject import Progress
from tests.engines.model.subjects import PAGE, Script, findings, flush, put, trial, within_bound
from tests.support.searches import outcomes, verdict

OLD, NEW = b"o" * 3 * PAGE, b"n" * 3 * PAGE


def expected(buggy):
    return Verdict.FAILED if buggy else Verdict.INTACT


@pytest.mark.parametrize("buggy", [True, False])
def test_one_name_lost_alone_among_many(tmp_path, buggy):
    """The check sees no fault in a directory that lacks its first or its last shard."""

    def body():
        for number in range(12):
            put(f"shard-{number}", b"", sync=True)
        if not buggy:
            flush(".")
        put("marker", b"", sync=True)
        put("log", b"", sync=True)
        flush(".")

    def check(files):
        return "shard-5" in files or not {"shard-0", "shard-11", "marker"} <= set(files)

    assert within_bound(Script(body, check=check), tmp_path) is expected(buggy)


@pytest.mark.parametrize("buggy", [True, False])
def test_a_marker_kept_alone_in_a_new_directory(tmp_path, buggy):
    def body():
        os.mkdir("step")
        for number in range(8):
            put(f"step/{number}", b"")
        if not buggy:
            flush("step")
        put("step/marker", b"")
        put("step/log", b"")

    script = Script(body, check=lambda files: set(files) != {"step", "step/marker"})
    assert within_bound(script, tmp_path) is expected(buggy)


@pytest.mark.parametrize(
    ("harm", "sync"),
    [*((harm, False) for harm in ("old", "empty", "page missing", "cut short")), ("old", True)],
)
def test_each_of_many_unflushed_files_is_damaged_alone(tmp_path, harm, sync):
    harmed = {
        "old": OLD,
        "empty": b"",
        "page missing": NEW[:PAGE] + bytes(PAGE) + NEW[:PAGE],
        "cut short": NEW[: len(NEW) // 2],
    }
    names = [str(number) for number in range(9)]
    wanted = dict.fromkeys(names, NEW) | {"4": harmed[harm]}

    def rewrite(data, sync=False):
        return lambda: [put(name, data, sync) for name in names]

    script = Script(rewrite(NEW, sync), rewrite(OLD), check=lambda files: files != wanted)
    assert within_bound(script, tmp_path) is expected(not sync)


def test_few_changes_are_tried_in_every_combination(tmp_path):
    script = Script(lambda: [put(name, b"") for name in "abcde"])
    assert within_bound(script, tmp_path) is Verdict.INTACT
    assert len({frozenset(files) for files in script.after()}) == 2**5


@pytest.mark.parametrize("buggy", [True, False])
def test_a_header_may_overtake_the_data_that_it_points_to(tmp_path, buggy):
    def body():
        file = os.open("f", os.O_WRONLY)
        os.pwrite(file, NEW, PAGE)
        if not buggy:
            os.fdatasync(file)
        os.pwrite(file, b"!", 0)
        os.fdatasync(file)

    def check(files):
        return not (files["f"].startswith(b"!") and files["f"].endswith(OLD))

    script = Script(body, lambda: put("f", bytes(PAGE) + OLD), check=check)
    assert within_bound(script, tmp_path) is expected(buggy)


def test_a_kill_must_fall_inside_a_single_write_in_place(tmp_path):
    def script(body):
        return Script(body, lambda: put("f", OLD), check=lambda files: files["f"] in (OLD, NEW))

    in_place = script(lambda: os.write(os.open("f", os.O_WRONLY), NEW))
    renaming = script(lambda: (put("g", NEW), os.rename("g", "f")))
    assert within_bound(in_place, tmp_path, Fault.KILL) is Verdict.FAILED
    assert within_bound(renaming, tmp_path, Fault.KILL) is Verdict.INTACT


@pytest.mark.parametrize("fault", [Fault.KILL, Fault.POWER_CUT])
@pytest.mark.parametrize("flags", [0, os.O_DSYNC])
def test_more_like_writes_make_the_bound_no_larger(tmp_path, fault, flags):
    def searched(writes):
        def body():
            files = [os.open(name, os.O_WRONLY | os.O_CREAT | flags) for name in "ab"]
            for number in range(2 * writes):
                os.write(files[number % 2], b"%8d" % number)

        return trial(findings(Script(body), tmp_path, fault, Budget(states=1)))

    few, many = searched(12), searched(60)
    assert few.required_total == many.required_total
    assert few.states_same < many.states_same
    assert "acknowledgement" in many.bound


@pytest.mark.parametrize("fault", [Fault.KILL, Fault.POWER_CUT])
def test_no_state_lies_outside_the_saves_in_focus(tmp_path, fault):
    class Focused(Script):
        def progress(self, output):
            progress = Progress.of(output)
            return replace(progress, in_focus=progress.saves_begun == 3)

    def body():
        for step in range(1, 6):
            script.say(f"begin {step}")
            put("f", b"%d" % step, sync=step != 3)
            script.say(f"ack {step}")

    script = Focused(body, lambda: put("f", b"0"))
    findings(script, tmp_path, fault)
    assert {Progress.of(output).begun_step for output, _ in script.seen} == {3}
    assert ({"f": b"2"} in script.after("ack 3")) is (fault is Fault.POWER_CUT)


def test_the_counts_are_right_before_the_search_starts(tmp_path):
    def searched(budget):
        script = Script(lambda: (put("g", NEW), os.rename("g", "f")), lambda: put("f", OLD))
        return trial(findings(script, tmp_path, budget=budget))

    begun, whole = searched(Budget(states=1)), searched(Budget())
    assert (begun.states_total, begun.required_total) == (whole.states_tried, whole.required_tried)
    assert begun.states_same == whole.states_same > 0


def saving(name, size_bytes=64 * KIB):
    strategy = resolve(f"tests.engines.model.savers:{name}")
    return StrategySubject(strategy, bank_spec("mixed", size_bytes))


def test_shards_with_no_marker_fail_and_the_calls_have_their_lines(tmp_path):
    found = findings(
        saving("ShardsWithoutMarker"), tmp_path, budget=Budget(optional_s=0, fail_fast=True)
    )
    assert verdict(found).unsafe
    flushes = [event.source for event in trial(found).events if event.action == "flush"]
    assert {source.text for source in flushes} == {"os.fsync(descriptor)"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "fault", "safe"),
    [
        ("Shards", Fault.POWER_CUT, True),
        ("OneShardUnflushed", Fault.POWER_CUT, False),
        *(("MappedThenRenamed", fault, True) for fault in (Fault.KILL, Fault.POWER_CUT)),
        ("MappedByTorch", Fault.POWER_CUT, True),
        ("MappedAndNotFlushed", Fault.POWER_CUT, False),
        ("MappedInPlace", Fault.KILL, False),
        *(("WriteAheadLog", fault, True) for fault in (Fault.KILL, Fault.POWER_CUT)),
        ("WriteAheadLogNotFlushed", Fault.POWER_CUT, False),
    ],
)
def test_the_bound_tells_real_savers_apart(tmp_path, name, fault, safe):
    budget = Budget(optional_s=0, fail_fast=True)
    found = findings(saving(name), tmp_path, fault, budget, lanes=True)
    assert verdict(found) is Verdict.INTACT if safe else verdict(found).unsafe, outcomes(found)[-1]
