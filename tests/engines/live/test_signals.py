"""A handled signal ends a paused call with EINTR. That is the engine's doing, and not the writer's."""

import os
import signal
import time
from contextlib import suppress

import pytest

from durabench.engines.live.attempt import attempt
from durabench.engines.live.engine import LiveEngine
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault, Reason, Verdict
from durabench.subjects.blame import NotToBlameError
from durabench.system.syscalls import seccomp
from durabench.system.syscalls.interceptor import intercepted
from tests.engines.block.subjects import Replacing
from tests.support.searches import directory, found_by, planned, verdict

SAFE = "rename+fsync+dirsync"


def start_timer(interval_s):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, interval_s, interval_s)


class Ticking(Replacing):
    def __init__(self, recipe, steps=2):
        super().__init__(recipe, 8 * KIB, steps)

    def run(self, directory, output):
        start_timer(0.001)
        super().run(directory, output)


def slowly(run):
    """Leave each call waiting before it is received, as a busy machine does."""
    while not run.writer.finished:
        time.sleep(0.005)
        if paused := run.poll(0.1):
            run.release(paused)


@pytest.mark.parametrize("restart_calls", [True, False])
def test_restarting_is_what_keeps_a_signal_from_failing_a_call(tmp_path, restart_calls):
    def run(folder, output):
        start_timer(0.001)
        os.mkdir(folder / "made")

    with intercepted(run, tmp_path, 30, restart_calls=restart_calls) as writer:
        while not writer.finished:
            time.sleep(0.1)
            if call := writer.poll(0.1):
                writer.allow(call)
    assert (writer.failure is None) is (tmp_path / "made").exists() is restart_calls


@pytest.mark.parametrize("old_kernel", [False, True])
def test_a_writer_with_a_timer_makes_each_call_once(tmp_path, monkeypatch, old_kernel):
    if old_kernel:
        # The kernel refuses a flag that it does not know.
        monkeypatch.setattr(seccomp, "_FLAG_WAIT_KILLABLE", 1 << 30)
    run = attempt(Ticking(SAFE), tmp_path, slowly)
    assert run.writer.failure is None
    assert [paused.id.ordinal for paused in run.passed if paused.call.action == "rename"] == [1, 2]


@pytest.mark.parametrize("fault", [Fault.NONE, Fault.KILL, Fault.IO_ERROR])
def test_a_timer_changes_no_verdict(tmp_path, fault):
    def found(recipe):
        return verdict(
            found_by(planned(LiveEngine(), Ticking(recipe, 1), fault, directory(tmp_path)))
        )

    assert found(SAFE) is Verdict.INTACT
    assert found("overwrite") is (Verdict.INTACT if fault is Fault.NONE else Verdict.LOST)


def test_a_writer_with_a_timer_is_blamed_for_its_own_error(tmp_path):
    class Raises(Ticking):
        def save(self, directory, data):
            super().save(directory, data)
            raise ValueError("its own")

    assert "its own" in str(attempt(Raises(SAFE), tmp_path, slowly).writer.failure)


class WaitsForItsAlarm(Replacing):
    """It counts on a signal to end a blocking read."""

    def run(self, directory, output):
        def wake(*_):
            raise TimeoutError

        super().run(directory, output)
        reading_end, _ = os.pipe()
        signal.signal(signal.SIGALRM, wake)
        with suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            os.read(reading_end, 1)


def test_a_signal_still_ends_the_wait_of_a_writer_that_lost_no_call(tmp_path):
    assert attempt(WaitsForItsAlarm(SAFE, KIB), tmp_path, slowly).writer.failure is None


def test_a_writer_that_can_run_neither_way_is_untested(tmp_path):
    class Both(WaitsForItsAlarm):
        timeout_s = 0.5

        def save(self, directory, data):
            start_timer(0.001)
            super().save(directory, data)
            signal.setitimer(signal.ITIMER_REAL, 0)

    with pytest.raises(NotToBlameError) as raised:
        attempt(Both(SAFE, KIB), tmp_path, slowly)
    assert raised.value.code is Reason.HARNESS_FAILED
