"""The ways in which checkpoints really get lost, each found by a user without privileges."""

import os

import pytest

from tests.support.commands import durabench, each, outcomes, public_directory, verdict
from tests.support.limited_fuse import limited_filesystem


@pytest.fixture
def home():
    with public_directory() as path:
        yield path


def crash(home, fault, *strategies, flags=(), surveyed=False, **variables):
    done = durabench(
        *("crash", "--size", "256KiB", "--fault", fault, "--out", "out.jsonl", *flags),
        *each("--strategy", *strategies),
        cwd=home,
        unprivileged=True,
        surveyed=surveyed,
        **variables,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert not list(home.glob(".durabench-*"))
    return done.returncode, {name: verdict(home / "out.jsonl", name, fault) for name in strategies}


def details(home, strategy, fault):
    return " ".join(o.detail for o in outcomes(home / "out.jsonl", strategy, fault))


@pytest.mark.parametrize("engine", ["live", pytest.param("model", marks=pytest.mark.long)])
def test_kills(home, engine):
    expected = {
        "overwrite": "lost",
        "overwrite+fsync": "lost",
        "rename": "intact",
        "rename+fsync+dirsync": "intact",
        "buggy:DeletesFirst": "lost",
        "buggy:StagesElsewhere": "lost",
        "buggy:ResumesFromNewestFolder": "lost",
        "buggy:TripsOverLeftovers": "stuck",
    }
    with public_directory("/dev/shm") as other:
        assert other.stat().st_dev != home.stat().st_dev
        found = crash(
            home, "kill", *expected, flags=["--engine", engine], OTHER_FILESYSTEM=str(other)
        )
    assert found == (1, expected)


def test_a_kill_after_the_save_returned_is_not_a_power_cut(home):
    crash(home, "kill", "overwrite", flags=["--engine", "live"])
    found = outcomes(home / "out.jsonl", "overwrite", "kill")
    assert (found[0].verdict, "written" in found[0].point) == ("lost", True)
    assert [o.verdict for o in found if o.point == "after step 2 was acknowledged"] == ["intact"]


@pytest.mark.long
def test_the_trial_is_long_enough_to_rotate(home):
    name = "buggy:KeepsFiveThenDeletesAll"
    _, found = crash(
        home, "kill", name, flags=["--engine", "live", "--max-states", "14"], surveyed=True
    )
    assert verdict(home / "out.jsonl", name, "none") == "intact"
    assert found[name].unsafe


@pytest.mark.long
def test_the_trial_reaches_a_deletion_that_comes_only_now_and_then(home):
    name = "buggy:PrunesInBatches"
    found = crash(home, "kill", name, flags=["--engine", "model"], surveyed=True)
    assert found == (1, {name: "lost"})


@pytest.mark.long
def test_the_first_save_of_all_is_cut_too(home):
    expected = {"buggy:NeverFlushesItsFolder": "lost", "buggy:Sound": "intact"}
    found = crash(home, "power-cut", *expected, flags=["--max-states", "8"], surveyed=True)
    assert found == (1, expected)
    assert "first save" in details(home, "buggy:NeverFlushesItsFolder", "power-cut")


def test_a_full_disk_cuts_a_write_short_and_stays_full(home):
    expected = {
        "buggy:IgnoresShortWrites": "lost",
        "buggy:MakesRoomAndRetries": "lost",
        "buggy:Sound": "intact",
    }
    assert crash(home, "io-error", *expected, flags=["--max-states", "3"]) == (1, expected)


def test_faults_that_need_no_crash(home):
    expected = {
        "buggy:Sound": "intact",
        "buggy:SortsAsText": "rolled-back",
        "buggy:NoSnapshot": "corrupt",
        "buggy:HangsInLoad": "lost",
        "buggy:CrashesInLoad": "lost",
        "buggy:RaisesAtStepFive": "stuck",
        "buggy:SavesNothing": "lost",
        "rename+async": "intact",
    }
    assert crash(home, "none", *expected, flags=["--timeout", "4s"]) == (1, expected)
    assert "optimizer.exp_avg" in details(home, "buggy:NoSnapshot", "none")
    assert "hung" in details(home, "buggy:HangsInLoad", "none")
    assert "signal 11" in details(home, "buggy:CrashesInLoad", "none")
    assert "no step five" in details(home, "buggy:RaisesAtStepFive", "none")


def test_errors_must_reach_the_caller(home):
    expected = {
        "buggy:HidesErrors": "rolled-back",
        "buggy:HidesDirectoryFlushErrors": "rolled-back",
        "buggy:RetriesFsync": "lost",
        "overwrite+fsync": "lost",
        "rename+fsync+dirsync": "intact",
        "rename+fsync+dirsync+async": "intact",
    }
    assert crash(home, "io-error", *expected, flags=["--max-states", "24"]) == (1, expected)
    hidden = outcomes(home / "out.jsonl", "buggy:HidesErrors", "io-error")
    caught = {tuple(o.point.split()[:3:2]) for o in hidden if "hid the error" in o.detail}
    assert {error for error, _ in caught} == {"ENOSPC", "EIO", "EDQUOT", "EMFILE", "ESTALE"}
    assert {call[:5] for _, call in caught} == {"opena", "write", "fsync", "close", "renam"}
    assert "hid the error" not in details(home, "overwrite+fsync", "io-error")


def test_power_cuts_fall_back_to_the_model(home):
    expected = {
        "own_strategy:Hasty": "rolled-back",
        "own_strategy:Careful": "intact",
        "buggy:SizesFirst": "corrupt",
    }
    assert crash(home, "power-cut", *expected) == (1, expected)
    found = outcomes(home / "out.jsonl", "own_strategy:Careful", "power-cut")
    assert {outcome.engine for outcome in found} == {"model"}


def test_a_chosen_filesystem_never_falls_back(home):
    found = crash(home, "power-cut", "durable", flags=["--fs", "xfs"])
    assert found == (3, {"durable": "untested"})
    assert "root" in details(home, "durable", "power-cut")


def test_a_mount_without_rename_leaves_the_other_strategies_to_run(home):
    expected = {"rename": "unsupported", "buggy:Sound": "unsupported", "marker+fsync": "intact"}
    with limited_filesystem(home) as mount:
        flags = [mount, "--engine", "live", "--max-states", "4"]
        assert crash(home, "kill", *expected, flags=flags) == (3, expected)
        assert os.listdir(mount) == []
    assert "rename" in details(home, "rename", "kill")
    assert "rename" in details(home, "buggy:Sound", "kill")


@pytest.mark.parametrize(
    "strategy", ["durable", pytest.param("durable+async", marks=pytest.mark.long)]
)
def test_our_own_writer_is_free_of_them_all(home, strategy):
    arguments = ("crash", "--strategy", strategy, "--size", "256KiB", "--out", "out.jsonl")
    done = durabench(*arguments, cwd=home, unprivileged=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for fault in ("none", "kill", "io-error", "power-cut"):
        assert verdict(home / "out.jsonl", strategy, fault) == "intact"
