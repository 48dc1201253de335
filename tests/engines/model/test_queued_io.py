"""A run that writes or flushes through io_uring or AIO is untested. One that only reads so is not."""

import ctypes
import mmap
import os
import platform
import struct
import time

import pytest

from durabench.engines.budget import Budget
from durabench.records.verdicts import Verdict
from durabench.system.processes.children import ChildError, call_forked
from tests.engines.model.subjects import Script, as_ordinary_user, findings, put
from tests.support.searches import outcomes

LIBC = ctypes.CDLL(None)
DATA = ctypes.create_string_buffer(b"x")


def aio(operation):
    """Set up a context, and apply an operation to the one byte of the file ``f``."""
    setup, submit, wait = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}[platform.machine()]
    context, event = ctypes.c_ulong(), ctypes.create_string_buffer(32)
    assert LIBC.syscall(setup, 1, ctypes.byref(context)) == 0
    if operation is None:
        return
    buffer = (0, 0) if operation == "flush" else (ctypes.addressof(DATA), 1)
    code = {"read": 0, "write": 1, "flush": 2}[operation]
    fields = (0, 0, 0, code, 0, os.open("f", os.O_RDWR), *buffer, 0, 0, 0, 0)
    request = ctypes.create_string_buffer(struct.pack("QIIHhIQQqQII", *fields))
    requests = ctypes.byref(ctypes.c_void_p(ctypes.addressof(request)))
    assert LIBC.syscall(submit, context, 1, requests) == 1
    assert LIBC.syscall(wait, context, 1, 1, event, None) == 1
    assert struct.unpack_from("q", event, 16) == (buffer[1],)


def ring(operation, polled=False):
    """The same through io_uring. The kernel takes a polled ring's requests with no call."""
    parameters = ctypes.create_string_buffer(120)
    struct.pack_into("I4xI", parameters, 8, 2 if polled else 0, 1000)
    descriptor = LIBC.syscall(425, 1, parameters)
    assert descriptor >= 0
    (tail,), (done,) = (struct.unpack_from("I", parameters, at) for at in (44, 84))
    queues = mmap.mmap(descriptor, mmap.PAGESIZE)
    requests = mmap.mmap(descriptor, 64, offset=0x10000000)
    if operation is None:
        return
    buffer = (0, 0) if operation == "flush" else (ctypes.addressof(DATA), 1)
    code = {"read": 22, "write": 23, "flush": 3}[operation]
    struct.pack_into("B3xiQQI", requests, 0, code, os.open("f", os.O_RDWR), 0, *buffer)
    queues[tail] = 1
    if not polled:
        assert LIBC.syscall(426, descriptor, 1, 1, 1, None, 0) == 1
    while not queues[done]:
        # The kernel's thread has to be woken only if it has gone to sleep.
        LIBC.syscall(426, descriptor, 0, 0, 2, None, 0)
        time.sleep(0.001)


def polled_ring(operation):
    ring(operation, polled=True)


@pytest.fixture(params=[aio, ring, polled_ring])
def queue(request):
    try:
        call_forked(lambda: request.param(None), 30)
    except ChildError:
        pytest.skip("this kernel or sandbox does not allow it")
    return request.param


def first_outcome(folder, queue, operation):
    """The run leaves no trace of its queued operation: the bytes are the same, and then deleted."""
    script = Script(lambda: (put("f", b"x"), queue(operation), os.unlink("f")))
    return outcomes(findings(script, folder, budget=Budget(states=1)))[0]


@pytest.mark.parametrize("operation", ["write", "flush"])
def test_a_queued_change_is_untested(tmp_path, queue, operation):
    outcome = first_outcome(tmp_path, queue, operation)
    assert outcome.verdict is Verdict.UNTESTED
    assert ("Linux AIO" if queue is aio else "io_uring") in outcome.detail


def test_setting_up_and_reading_are_not_punished(tmp_path, queue):
    for operation in [None] if queue is polled_ring else [None, "read"]:
        outcome = first_outcome(tmp_path, queue, operation)
        assert outcome.verdict is Verdict.INTACT, outcome.detail


def test_root_is_not_needed(tmp_path, queue):
    def attempt(folder):
        return [first_outcome(folder, queue, operation).verdict for operation in (None, "flush")]

    assert attempt(tmp_path) == as_ordinary_user(attempt) == [Verdict.INTACT, Verdict.UNTESTED]
