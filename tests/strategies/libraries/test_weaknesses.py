"""Each library's known weakness under a real SIGKILL, beside the way of using it that survives."""

import tempfile

import pytest

from durabench.banks.shapes import bank_spec
from durabench.engines.live.attempt import attempt
from durabench.records.verdicts import Verdict
from durabench.strategies.libraries import staging
from durabench.subjects.strategy import StrategySubject
from tests.support.libraries import library

BANK = bank_spec("mixed", 256 * 1024)
STEPS = 3


def killed_before(action, file, strategy, scratch):
    """The verdict on a kill in the last save, before its first such call on such a file."""
    subject = StrategySubject(strategy, BANK, STEPS, 60)

    def strike(run):
        for paused in run.calls():
            if (paused.step, paused.call.action) == (STEPS, action) and file in str(paused.call):
                return
            run.release(paused)
        pytest.fail(f"{strategy.name} made no {action} of {file}")

    run = attempt(subject, scratch, strike)
    return subject.judge(run.directory, bytes(run.writer.output)).verdict


@pytest.mark.parametrize(
    ("name", "safer", "action", "file"),
    [
        pytest.param("dcp", "dcp+steps", "write", ".distcp", id="dcp overwrites its folder"),
        pytest.param(
            "ignite+include-self", "ignite+keep2", "write", "tmp", id="ignite deletes first"
        ),
        pytest.param(
            "trainer", "trainer+fallback", "open", "trainer_state", id="trainer takes the newest"
        ),
        pytest.param(
            "accelerate", "accelerate+fallback", "open", "optimizer", id="accelerate does too"
        ),
    ],
)
def test_a_kill_loses_the_checkpoint_unless_the_safer_way_is_used(
    name, safer, action, file, tmp_path
):
    assert killed_before(action, file, library(name), tmp_path) is Verdict.LOST
    assert killed_before(action, file, library(safer), tmp_path) is Verdict.INTACT


def test_accelerate_deletes_before_it_saves(tmp_path):
    def verdict(total_limit):
        strategy = library("accelerate+fallback", total_limit=total_limit)
        return killed_before("mkdir", "checkpoint_", strategy, tmp_path)

    assert (verdict(1), verdict(2)) == (Verdict.LOST, Verdict.INTACT)


def test_ignite_by_default_goes_back_to_the_step_that_it_resumed_from(tmp_path):
    assert killed_before("write", "tmp", library("ignite"), tmp_path) is Verdict.ROLLED_BACK


def test_ignite_that_remembers_its_files_trips_over_one_it_had_deleted(tmp_path):
    strategy = library("ignite+keep2", include_self=True)
    assert killed_before("write", "tmp", strategy, tmp_path) is Verdict.STUCK


def test_lightning_copies_over_last_ckpt_from_another_filesystem(tmp_path, tmpdir_elsewhere):
    assert killed_before("write", "last.ckpt", library("lightning"), tmp_path) is Verdict.LOST
    assert list(tmpdir_elsewhere.iterdir()) == []
    fallback = library("lightning+fallback")
    assert killed_before("write", "last.ckpt", fallback, tmp_path) is Verdict.INTACT
    beside = library("lightning+tmpdir")
    assert killed_before("rename", "last.ckpt", beside, tmp_path) is Verdict.INTACT


def test_lightning_survives_when_tmpdir_is_on_the_same_filesystem(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert killed_before("rename", "last.ckpt", library("lightning"), tmp_path) is Verdict.INTACT


def test_a_sweep_takes_only_staging_folders_that_nobody_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    theirs = tmp_path / "theirs"
    (theirs / "file").mkdir(parents=True)
    (tmp_path / "durabench-staging-dead" / "file").mkdir(parents=True)
    link = tmp_path / "durabench-staging-link"
    link.symlink_to(theirs)
    with staging.private_folder() as held:
        staging.sweep()
        assert set(tmp_path.iterdir()) == {theirs, link, held}
    assert not held.exists()
    assert (theirs / "file").exists()
