"""Each lane builds its states at the run's own path, unseen by the others and with no more rights."""

import os
from pathlib import Path

import pytest

from durabench.engines.model import lanes
from durabench.engines.model.engine import ModelEngine
from durabench.records.verdicts import Fault
from durabench.system.processes.children import forked
from tests.engines.model.subjects import Script, as_ordinary_user, put, snapshot
from tests.support.searches import directory


def examined(script, folder, look):
    def examine(recordings):
        return map(look, recordings)

    (seen,) = ModelEngine().record(script, Fault.KILL, directory(folder), 0, examine)
    return seen


def identity():
    status = Path("/proc/self/status").read_text().splitlines()
    return os.getuid(), os.getgid(), [line for line in status if line.startswith("CapEff")]


def side_by_side(folder):
    """Open two states at once. Return their files, or ``None`` if there can be no lanes here."""

    def look(recording):
        states = [recording.states[0], recording.states[-1]]

        def hold(number):
            def body(channel):
                with recording.lane(number), states[number].open() as state:
                    channel.send((state.directory, identity()))
                    channel.receive()
                    channel.send(snapshot(state.directory))

            return body

        if not recording.lane:
            return None
        with forked(hold(0)) as first, forked(hold(1)) as second:
            assert first.receive(30) == second.receive(30) == (script.directory, identity())
            for child in (first, second):
                child.channel.send(None)
            return first.receive(30), second.receive(30)

    script = Script(lambda: put("f", b"1"))
    seen = examined(script, folder, look)
    assert not list(folder.iterdir())
    return seen


@pytest.mark.parametrize("ordinary", [False, True])
def test_two_lanes_hold_different_files_at_one_path(tmp_path, ordinary):
    seen = side_by_side(tmp_path)
    if ordinary:
        seen = as_ordinary_user(side_by_side)
    if seen is None:
        pytest.skip("needs a mount namespace")
    assert seen[0] == {"f": b"1"} != seen[1]


@pytest.mark.parametrize("crosses", [True, False])
def test_a_writer_that_renames_files_in_from_outside_gets_no_lanes(tmp_path, crosses):
    if not lanes.available(tmp_path):
        pytest.skip("needs a mount namespace")
    staged = tmp_path / "staged" if crosses else "staged"
    script = Script(lambda: (put(staged, b"1"), os.rename(staged, "f")))
    assert examined(script, tmp_path, lambda recording: recording.lane is None) is crosses
