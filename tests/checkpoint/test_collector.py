import gc

import pytest

import durabench
from durabench.checkpoint.runtime.collector import collector_paused
from durabench.system.processes.children import call_forked


def test_a_load_that_fails_leaves_the_collector_on(tmp_path):
    (tmp_path / "torn.pt").write_bytes(b"torn")
    with pytest.raises(durabench.DamagedCheckpointError):
        durabench.load(tmp_path / "torn.pt")
    assert gc.isenabled()


def test_a_collector_that_was_off_stays_off():
    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()


def test_a_child_forked_meanwhile_has_it_on():
    with collector_paused():
        assert call_forked(gc.isenabled, 30)
