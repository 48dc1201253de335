import fcntl
import os

import pytest

from durabench.storage.abilities import refused_calls
from durabench.storage.probes import excludes
from durabench.system.scratch.folders import scratch_folder
from tests.support.limited_fuse import limited_filesystem
from tests.support.small_mounts import call_unprivileged


@pytest.mark.parametrize(
    "refuse",
    [
        (),
        ("rename", "link", "seek"),
        ("symlink", "fsync", "append"),
        ("dirsync", "direct", "truncate", "chmod"),
    ],
    ids=str,
)
def test_each_refusal_is_found_without_root_and_no_other(open_path, refuse):
    def probe():
        with scratch_folder(point) as scratch:
            return refused_calls(scratch), os.listdir(scratch)

    with limited_filesystem(open_path, refuse) as point:
        refused, left = call_unprivileged(probe)
        assert left == os.listdir(point) == []
    assert refused.keys() == set(refuse)
    assert all(refused.values())


def test_a_lock_that_lets_a_second_process_in_is_reported(tmp_path):
    def shared_lock(descriptor, flags):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)

    (tmp_path / "lock").touch()
    assert excludes(fcntl.flock, tmp_path / "lock") is None
    assert excludes(shared_lock, tmp_path / "lock") == "a second process gets the lock too"
