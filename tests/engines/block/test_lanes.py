"""Each lane has a disk of its own, and whatever happens to it leaves no verdict and nothing behind."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from durabench.engines.block import recorder
from durabench.engines.block.engine import BlockEngine
from durabench.records.errors import UntestableError
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault
from durabench.system.linux.loops import backing_file
from durabench.system.processes.children import forked
from durabench.system.scratch.folders import remove_tree
from tests.engines.block.subjects import Replacing, is_alive, left_behind, require
from tests.support.searches import planned_cuts


def in_two_lanes(folder, act):
    """Open the same state in two lanes at once, and return what ``act`` makes of it in each."""
    require()
    cuts = planned_cuts(Replacing("rename+fsync+dirsync", 16 * KIB, steps=1), "ext4", folder)

    def examine(recordings):
        recording = next(recordings)

        def be_lane(channel, number):
            with recording.lane(number), recording.states[0].open() as state:
                (state.directory / f"lane-{number}").touch()
                channel.send("open")
                channel.receive()
                result = act(state.directory)
            channel.send(result)

        with forked(lambda c: be_lane(c, 0)) as first, forked(lambda c: be_lane(c, 1)) as second:
            assert [first.receive(60), second.receive(60)] == ["open", "open"]
            first.channel.send("go")
            second.channel.send("go")
            yield from (first.receive(60), second.receive(60))

    return list(BlockEngine().record(cuts.subject, Fault.POWER_CUT, cuts.storage, 0, examine))


def device_of(directory):
    number = directory.stat().st_dev
    return Path(os.readlink(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}")).name


def test_lanes_share_the_path_and_nothing_else(tmp_path):
    first, second = in_two_lanes(tmp_path, lambda path: (path, sorted(os.listdir(path))))
    assert first == (second[0], ["lane-0", "model"])
    assert second[1] == ["lane-1", "model"]
    assert (os.listdir(tmp_path), left_behind(tmp_path)) == ([], [])


def signal_own_recorder(harness, directory, number):
    """A lane's recorder is the harness's child that has the overlay beside the lane's disk open."""
    overlay = str(backing_file(Path(device_of(directory))).with_name("overlay.data"))
    for process in psutil.Process(harness).children():
        with suppress(psutil.NoSuchProcess):
            if overlay in (file.path for file in process.open_files()):
                process.send_signal(number)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lane_whose_recorder_fails_ends_the_search_as_untested(tmp_path, monkeypatch, number):
    monkeypatch.setattr(recorder, "STALL_S", 2.0 if number == signal.SIGSTOP else 30.0)
    harness = os.getpid()

    def act(directory):
        signal_own_recorder(harness, directory, number)
        with suppress(OSError):
            (directory / "model").read_bytes()

    with pytest.raises(UntestableError, match="The recorder died"):
        in_two_lanes(tmp_path, act)
    assert (os.listdir(tmp_path), left_behind(tmp_path)) == ([], [])


def test_sigkill_leaves_nothing_even_of_lanes_that_wait_for_a_stalled_disk(tmp_path):
    def body(channel):
        harness = os.getpid()

        def act(directory):
            signal_own_recorder(harness, directory, signal.SIGSTOP)
            channel.send(device_of(directory))
            (directory / "model").read_bytes()

        in_two_lanes(tmp_path / "scratch", act)

    (tmp_path / "scratch").mkdir()
    with forked(body) as harness:
        assert harness.receive(60) != harness.receive(60)
        assert len(left_behind(tmp_path)) == 3
        family = psutil.Process(harness.pid).children(recursive=True)
        os.kill(harness.pid, signal.SIGKILL)
        deadline_s = time.monotonic() + 30
        while any(map(is_alive, family)) and time.monotonic() < deadline_s:
            time.sleep(0.02)
        assert not any(map(is_alive, family))
        assert left_behind(tmp_path) == []
    remove_tree(tmp_path / "scratch")
