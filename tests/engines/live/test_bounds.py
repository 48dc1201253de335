"""What the bounds of kills and errors hold, and what makes them unknown."""

import ctypes
import mmap
import os
import platform
import struct
from contextlib import suppress
from dataclasses import replace

import pytest

from durabench.engines.budget import Budget
from durabench.engines.live.engine import LiveEngine
from durabench.engines.live.io_errors import every_error
from durabench.engines.live.kills import every_kill
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault, Verdict
from durabench.subjects.subject import Progress
from durabench.system.linux.libc import LIBC
from tests.engines.block.subjects import Replacing, flush
from tests.engines.live.test_honest_errors import CREATE, SAFE, publish, write_flushed
from tests.support.searches import directory, found_by, outcomes, planned, verdict

IO_SUBMIT = {"x86_64": 209, "aarch64": 2}
IO_URING_ENTER = 426


def saving(save, steps=1):
    subject = Replacing(SAFE, 8 * KIB, steps)
    subject.save = save
    return subject


def searched(subject, fault, scratch, until=None):
    only_required = Budget.by_default(optional_s=0)
    return found_by(planned(LiveEngine(), subject, fault, directory(scratch), only_required), until)


@pytest.mark.parametrize(
    ("again", "expected"), [("rename", Verdict.INTACT), ("flush", Verdict.ROLLED_BACK)]
)
def test_a_second_flush_alone_does_not_make_up_for_a_failed_one(tmp_path, again, expected):
    def save(folder, data):
        publish(folder, data, flushed=False)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            publish(folder, data) if again == "rename" else os.fsync(descriptor)

    until = expected if expected.unsafe else None
    assert verdict(searched(saving(save), Fault.IO_ERROR, tmp_path, until)) is expected


def test_a_directory_that_cannot_be_opened_is_not_flushed(tmp_path):
    def save(folder, data):
        publish(folder, data, flushed=False)
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except OSError:
            return
        os.fsync(descriptor)

    last = outcomes(searched(saving(save), Fault.IO_ERROR, tmp_path, Verdict.ROLLED_BACK))[-1]
    assert last.verdict is Verdict.ROLLED_BACK
    assert "openat . " in last.point


@pytest.mark.parametrize("plan", [every_kill, every_error])
def test_many_like_writes_are_one_case(tmp_path, plan):
    def recording(piece_bytes):
        def save(folder, data):
            file = os.open(folder / "new", CREATE)
            for start in range(0, len(data), piece_bytes):
                os.pwrite(file, data[start : start + piece_bytes], start)

        return plan(saving(save), tmp_path, 0)

    few, many = recording(256), recording(16)
    assert (many.required, many.same - few.same) == (few.required, 512 - 32)
    for planned_state in list(many.states)[: many.required]:
        with planned_state.open() as state:
            assert state.point


@pytest.mark.parametrize("maps", [False, True])
def test_a_kill_before_a_flush_is_left_out_only_if_no_map_can_change_the_file(tmp_path, maps):
    def save(folder, data):
        with (folder / "model").open("r+b") as file:
            if maps:
                mmap.mmap(file.fileno(), 0).close()
            os.fsync(file.fileno())

    assert (every_kill(saving(save), tmp_path, 0).same == 0) is maps


@pytest.mark.parametrize("plan", [every_kill, every_error])
def test_saves_that_only_lead_up_get_no_states(tmp_path, plan):
    def required(steps, focus):
        subject = saving(publish, steps)
        subject.progress = lambda output: replace(
            Progress.of(output), in_focus=Progress.of(output).saves_begun in focus
        )
        return plan(subject, tmp_path, 0).required

    assert required(3, {3}) == required(1, {1}) < required(3, {2, 3})


def test_the_simplest_failure_is_in_the_first_save(tmp_path):
    def save(folder, data):
        write_flushed(folder / "model", data)
        flush(folder)

    states = list(every_error(saving(save, steps=2), tmp_path, 0).states)
    with states[0].open() as state:
        point = state.point
    with next(iter(states[0].smaller())).open() as state:
        assert state.point == point.replace("step 2", "step 1") != point


def submit_through_aio(descriptor):
    """The context is invalid, so the kernel does nothing. The engine sees the request all the same."""
    request = ctypes.create_string_buffer(struct.pack("=20xi40x", descriptor))
    requests = (ctypes.c_void_p * 1)(ctypes.addressof(request))
    LIBC.syscall(IO_SUBMIT[platform.machine()], ctypes.c_long(0), ctypes.c_long(1), requests)


@pytest.mark.parametrize(
    ("fault", "queue"), [(Fault.KILL, "io_uring"), (Fault.KILL, ""), (Fault.IO_ERROR, "Linux AIO")]
)
def test_queued_requests_are_never_a_pass(tmp_path, fault, queue):
    def save(folder, data):
        if queue == "io_uring":
            LIBC.syscall(IO_URING_ENTER, -1, 1, 0, 0, None, 0)
        else:
            with suppress(OSError):
                submit_through_aio(os.open(folder / "model" if queue else os.devnull, os.O_RDONLY))
        publish(folder, data)

    found = searched(saving(save), fault, tmp_path)
    assert verdict(found) is (Verdict.UNTESTED if queue else Verdict.INTACT)
    assert queue in outcomes(found)[-1].detail
