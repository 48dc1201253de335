import errno
import os
from pathlib import Path

import pytest
import torch

import durabench
from durabench.checkpoint.io import filesystems, mount_check
from tests.checkpoint.watching import watched
from tests.support.limited_fuse import limited_filesystem


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    with limited_filesystem(tmp_path_factory.mktemp("complete"), refuse=()) as mount:
        yield mount


def test_a_mount_that_cannot_flush_a_file_is_refused_before_any_data_is_written(tmp_path):
    def save():
        with pytest.raises(OSError, match="flush a file") as caught:
            durabench.save(torch.ones(9), mount / "a.pt")
        return caught.value

    with limited_filesystem(tmp_path, refuse=["fsync"]) as mount:
        calls, message = watched(mount, save)
        # This one byte is the check's own.
        assert [call.size_bytes for call in calls if call.action == "write"] == [1]
        assert "another filesystem" in message
        assert str(mount / "a.pt") in message
        assert os.listdir(mount) == []


def test_a_mount_that_has_them_all_is_tried_once_and_flushed_after_each_rename(complete):
    def save_twice():
        for _ in range(2):
            durabench.save(torch.ones(9), complete / "twice/a.pt")

    calls, _ = watched(complete, save_twice)
    assert [call.action for call in calls].count("rename") == 3
    assert [(call.action, call.paths[-1]) for call in calls[-3:]] == [
        ("rename", "twice/a.pt"),
        ("flush", "twice/a.pt"),
        ("flush", "twice"),
    ]
    assert os.listdir(complete / "twice") == ["a.pt"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("number", [errno.EIO, errno.EPERM])
def test_a_real_error_is_raised_and_is_not_taken_for_a_missing_call(complete, number):
    """sshfs reports a full server as EPERM."""

    def attempt(failing):
        directory = complete / f"{number}-{failing}"
        directory.mkdir()
        counted = []

        def save_twice():
            with pytest.raises(OSError, match=rf"Errno {number}\]"):
                durabench.save("old", directory / "a.pt")
            durabench.save("new", directory / "a.pt")

        def answer(_, call):
            if call.action not in ("write", "flush", "rename"):
                return 0
            counted.append(call)
            return number if len(counted) == failing else 0

        watched(directory, save_twice, answer)
        assert [call.action for call in counted[-3:]] == ["rename", "flush", "flush"]

    # The check makes seven such calls, and the save five.
    for failing in range(1, 13):
        attempt(failing)


def test_a_local_disk_may_not_refuse_to_flush_a_directory(tmp_path):
    def save():
        with pytest.raises(OSError, match="Invalid argument"):
            durabench.save("new", tmp_path / "a.pt")

    watched(tmp_path, save, lambda _, call: errno.EINVAL if call.paths == (".",) else 0)


@pytest.mark.parametrize(
    ("options", "warned"), [("soft", True), ("softerr", True), ("hard,softreval", False)]
)
def test_a_soft_nfs_mount_is_warned_of(tmp_path, options, warned):
    table = tmp_path / "mountinfo"
    table.write_text(
        "21 1 0:5 / / rw - nfs4 other:/ rw,soft\n"
        f"36 21 0:53 / /a\\040b rw shared:1 - nfs4 server:/ rw,vers=4.2,{options},proto=tcp\n"
    )
    risk = mount_check.risk_of(filesystems.mount_entry(os.makedev(0, 53), table), Path("/a b"))
    assert (risk is not None and "option hard" in risk) is warned
