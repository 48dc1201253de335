import os

import pytest
import torch

import durabench
from tests.checkpoint.watching import watched
from tests.support.limited_fuse import limited_filesystem


@pytest.mark.parametrize(
    ("call", "cause"),
    [("rename", "rename a file"), ("fsync", "flush a file"), ("dirsync", "flush a directory")],
)
def test_a_mount_that_lacks_a_call_is_refused_before_any_data_is_written(tmp_path, call, cause):
    def save():
        with pytest.raises(OSError, match=cause) as caught:
            durabench.save(torch.ones(9), mount / "a.pt")
        return caught.value

    with limited_filesystem(tmp_path, refuse=[call]) as mount:
        calls, message = watched(mount, save)
        assert "write" not in [call.action for call in calls]
        assert "another filesystem" in message
        assert str(mount / "a.pt") in message
        assert os.listdir(mount) == []


def test_a_mount_that_has_them_all_is_tried_once(tmp_path):
    def save_twice():
        for _ in range(2):
            durabench.save(torch.ones(9), mount / "a.pt")

    with limited_filesystem(tmp_path, refuse=()) as mount:
        calls, _ = watched(mount, save_twice)
        assert [call.action for call in calls].count("rename") == 3
        assert os.listdir(mount) == ["a.pt"]
