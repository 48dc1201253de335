"""``durabench.publish``: what it leaves after a crash, what it refuses, and what it clears away."""

import json
import os
import signal
import stat
from contextlib import suppress

import numpy as np
import pytest

import durabench
from durabench.banks.shapes import bank_spec
from durabench.checkpoint.io import folder_moves, staging, trees
from durabench.checkpoint.io.siblings import ABANDONED_AFTER_S
from durabench.engines.model.engine import ModelEngine
from durabench.records.verdicts import Fault, Verdict
from durabench.strategies.registry import resolve
from durabench.subjects.strategy import StrategySubject
from durabench.system.processes.children import ChildError, call_forked
from tests.support import searches
from tests.support.limited_fuse import limited_filesystem
from tests.support.small_mounts import small_tmpfs

FOREIGN = f".durabench-{'0' * 16}-1-1-{'0' * 16}.staging"


def publish_files(folder, **texts):
    with durabench.publish(folder) as staged:
        staged.mkdir()
        for name, text in texts.items():
            (staged / name).write_text(text)


def contents(folder):
    return {name: (folder / name).read_text() for name in trees.files_under(folder)}


@pytest.mark.parametrize(
    ("name", "safe"),
    [
        ("Published", True),
        ("InPlace", False),
        pytest.param("Moved", True, marks=pytest.mark.long),
        ("MovedWithoutRecovery", False),
    ],
)
def test_a_folder_survives_every_power_cut_of_the_model(name, safe, tmp_path):
    strategy = resolve(f"tests.support.publishers:{name}")
    subject = StrategySubject(strategy, bank_spec("mixed", 4096), 1, 60)
    search = searches.planned(ModelEngine(), subject, Fault.POWER_CUT, searches.directory(tmp_path))
    verdict = searches.verdict(searches.found_by(search, until=None if safe else Verdict.LOST))
    assert verdict is Verdict.INTACT if safe else verdict.unsafe


def test_a_file_keeps_its_name_while_it_is_written_and_its_mode_afterwards(tmp_path):
    path = tmp_path / "new" / "weights.npy"
    for value in (1, 2):
        with durabench.publish(path) as staged:
            assert (staged.name, staged.exists()) == ("weights.npy", False)
            np.save(staged, value)
        assert np.load(path) == value
        if value == 1:
            path.chmod(0o640)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert os.listdir(path.parent) == ["weights.npy"]


@pytest.mark.parametrize("place", ["local", "fuse"])
def test_a_folder_replaces_the_old_one_whole(place, tmp_path):
    def replace_twice(directory):
        publish_files(f"{directory}/model/", a="1", b="1")
        publish_files(directory / "model", a="2", c="2")
        assert contents(directory) == {"model/a": "2", "model/c": "2"}

    if place == "local":
        replace_twice(tmp_path)
    else:
        with limited_filesystem(tmp_path, refuse=()) as mount:
            replace_twice(mount)


def fail(staged):
    staged.write_text("new")
    raise KeyError


@pytest.mark.parametrize(
    ("write", "error", "words"),
    [
        (fail, KeyError, None),
        (lambda staged: None, FileNotFoundError, "wrote nothing"),
        (lambda staged: np.save(staged, 1), ValueError, "old.npy beside"),
        (lambda staged: staged.mkdir(), NotADirectoryError, "cannot replace each other"),
        (lambda staged: staged.with_name(staging.CLAIM).unlink(), OSError, "removed the staging"),
    ],
)
def test_a_block_that_goes_wrong_changes_nothing(write, error, words, tmp_path):
    (tmp_path / "old").write_text("old")
    with pytest.raises(error, match=words), durabench.publish(tmp_path / "old") as staged:
        write(staged)
    assert contents(tmp_path) == {"old": "old"}
    assert os.listdir(tmp_path) == ["old"]


def test_what_cannot_be_replaced_is_refused_before_the_block_runs(tmp_path):
    def refused(path, words):
        with pytest.raises(OSError, match=words), durabench.publish(path):
            pytest.fail("The block ran.")

    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "Only a regular file or a folder")
    with small_tmpfs(tmp_path / "mount") as mount:
        refused(mount, "Name a folder inside it")
    with limited_filesystem(tmp_path) as mount:
        refused(mount / "file", "cannot rename")


def test_a_killed_writers_folder_is_cleared_and_a_live_one_is_not(tmp_path):
    def die():
        with durabench.publish(tmp_path / "killed") as staged:
            staged.write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

    with suppress(ChildError):
        call_forked(die, 30)
    assert len(os.listdir(tmp_path)) == 1
    with durabench.publish(tmp_path / "outer") as staged:
        staged.write_text("outer")
        publish_files(tmp_path / "here", a="1")
        call_forked(lambda: publish_files(tmp_path / "there", a="2"), 30)
    assert sorted(os.listdir(tmp_path)) == ["here", "outer", "there"]


def test_another_hosts_folder_is_cleared_only_when_nothing_in_it_is_recent(tmp_path):
    folder = tmp_path / FOREIGN
    folder.mkdir()
    (folder / "part").write_text("growing")
    for path, left in ((folder, [FOREIGN]), (folder / "part", [])):
        long_ago_s = path.stat().st_mtime - 2 * ABANDONED_AFTER_S
        os.utime(path, (long_ago_s, long_ago_s))
        staging.recover(tmp_path)
        assert os.listdir(tmp_path) == left


def leave_record(directory, **record):
    (directory / FOREIGN / "model").mkdir(parents=True)
    (directory / FOREIGN / "model" / "a").write_text("new")
    record = {"version": 1, "target": "model", "delete": []} | record
    (directory / FOREIGN / folder_moves.RECORD).write_text(json.dumps(record))


def test_moves_that_another_host_left_unfinished_are_finished_with_a_warning(tmp_path):
    publish_files(tmp_path / "model", a="old", b="old")
    leave_record(tmp_path, delete=["b"])
    with pytest.warns(UserWarning, match="half replaced"):
        publish_files(tmp_path / "other", a="1")
    assert contents(tmp_path / "model") == {"a": "new"}


@pytest.mark.parametrize(
    "record",
    [
        {"delete": ["../../precious"]},
        {"delete": ["link/precious"]},
        {"target": "..", "delete": ["precious"]},
        {"target": "outside", "delete": ["precious"]},
    ],
)
def test_a_record_cannot_reach_outside_its_directory(record, tmp_path):
    (tmp_path / "precious").write_text("kept")
    download = tmp_path / "download"
    leave_record(download, **record)
    (download / "model").mkdir()
    (download / "model" / "link").symlink_to(tmp_path)
    (download / "outside").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="not inside"):
        staging.recover(download)
    assert (tmp_path / "precious").read_text() == "kept"
