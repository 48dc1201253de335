"""Stores into a shared mapping are unflushed writes, however the mapping came about."""

import ctypes
import mmap
import os

import pytest

from durabench.engines.budget import Budget
from durabench.records.sizes import GIB, MIB
from durabench.records.verdicts import Fault, Verdict
from tests.engines.model.subjects import (
    PAGE,
    Script,
    as_ordinary_user,
    findings,
    flush,
    put,
    trial,
    within_bound,
)

LIBC = ctypes.CDLL(None)
LIBC.mmap.restype = ctypes.c_void_p
OLD, NEW = b"o" * 4 * PAGE, b"n" * 4 * PAGE
MS_ASYNC = 1


def mapped(name="f", size=0, **more):
    descriptor = os.open(name, os.O_RDWR | os.O_CREAT)
    if size:
        os.ftruncate(descriptor, size)
    return mmap.mmap(descriptor, 0, **more)


def stored(name="f", size=0):
    mapping = mapped(name, size)
    mapping[:] = NEW
    return mapping


def held_at_the_end(tmp_path, body, fault=Fault.POWER_CUT, name="f"):
    script = Script(body, lambda: put("f", OLD))
    assert within_bound(script, tmp_path, fault) is Verdict.INTACT
    return {files.get(name) for files in script.after()}


def msync_async(mapping):
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    assert LIBC.msync(ctypes.c_void_p(address), len(mapping), MS_ASYNC) == 0


@pytest.mark.parametrize(
    ("afterwards", "kept"),
    [
        (mmap.mmap.flush, True),
        (lambda _: flush("f"), True),
        (lambda mapping: (mapping.close(), flush("f")), True),
        (lambda mapping: (mapping.flush(2 * PAGE, 2 * PAGE), mapping.flush(0, PAGE + 1)), True),
        (mmap.mmap.close, False),
        (msync_async, False),
    ],
)
def test_what_flushes_a_store(tmp_path, afterwards, kept):
    found = held_at_the_end(tmp_path, lambda: afterwards(stored()))
    assert found == {NEW} if kept else {OLD, NEW} < found


def test_msync_keeps_only_its_range_of_the_file(tmp_path):
    def body():
        stored()
        mapped(offset=2 * PAGE).flush(0, PAGE)

    found = held_at_the_end(tmp_path, body)
    assert {data[2 * PAGE : 3 * PAGE] for data in found} == {NEW[:PAGE]}
    assert OLD[: 2 * PAGE] + NEW[:PAGE] + OLD[:PAGE] in found


def test_a_flush_does_not_cover_a_later_store(tmp_path):
    def body():
        mapping = mapped()
        mapping.flush()
        mapping[:] = NEW

    assert {OLD, NEW} < held_at_the_end(tmp_path, body)


def made_writable_later():
    file = os.open("f", os.O_RDWR)
    address = LIBC.mmap(None, len(NEW), mmap.PROT_READ, mmap.MAP_SHARED, file, ctypes.c_long(0))
    assert LIBC.mprotect(ctypes.c_void_p(address), len(NEW), mmap.PROT_WRITE) == 0
    ctypes.memmove(address, NEW, len(NEW))


def by_a_child_that_outlives_its_parents_mapping():
    mapping, (reading, writing) = mapped(), os.pipe()
    if (pid := os.fork()) == 0:
        os.read(reading, 1)
        mapping[:] = NEW
        os._exit(0)
    mapping.close()
    # So much comparing makes the recorder look for files that are no longer mapped.
    for _ in range(10 * MIB // len(NEW)):
        os.write(writing, b"")
    os.write(writing, b".")
    os.waitpid(pid, 0)


def after_a_rename():
    os.rename("f", "g")
    mapping = mapped("g")
    os.rename("g", "f")
    mapping[:] = NEW


def after_its_name_is_deleted():
    os.link("f", "g")
    mapping = mapped("g")
    os.unlink("g")
    mapping[:] = NEW


def after_growing():
    os.truncate("f", PAGE)
    mapping = mapped()
    mapping.resize(len(NEW))
    mapping[:] = NEW


@pytest.mark.parametrize(
    "body",
    [
        made_writable_later,
        by_a_child_that_outlives_its_parents_mapping,
        after_a_rename,
        after_its_name_is_deleted,
        after_growing,
    ],
)
def test_stores_are_followed(tmp_path, body):
    assert held_at_the_end(tmp_path, body, Fault.KILL) == {NEW}


def test_a_private_mapping_changes_nothing(tmp_path):
    def body():
        mapped(flags=mmap.MAP_PRIVATE)[:] = NEW
        put("g", b"")

    assert held_at_the_end(tmp_path, body) == {OLD}


def test_the_holes_of_a_vast_file_are_not_read(tmp_path):
    def body():
        mapping = mapped("vast", 256 * GIB)
        mapping[-1:] = b"x"
        os.unlink("vast")

    events = trial(findings(Script(body), tmp_path, Fault.KILL, Budget(states=1))).events
    assert [(e.action, e.overwrites) for e in events if e.call == "mmap store"] == [
        ("write", False)
    ]


@pytest.mark.parametrize("waits", [True, False])
def test_a_store_has_its_place_among_the_printed_lines(tmp_path, waits):
    def body():
        mapping = stored() if waits else mapped()
        script.say("saved")
        mapping[:] = NEW

    script = Script(body, lambda: put("f", OLD))
    within_bound(script, tmp_path, Fault.KILL)
    assert ({files["f"] for files in script.after("saved")} == {NEW}) is waits


def test_a_file_that_was_mapped_elsewhere_and_moved_in_is_untested(tmp_path):
    def body():
        stored(tmp_path / "staged", len(NEW)).flush()
        os.rename(tmp_path / "staged", "f")

    (outcome,) = findings(Script(body), tmp_path)
    assert outcome.verdict is Verdict.UNTESTED
    assert "through mmap outside the directory" in outcome.detail


def test_only_a_flushed_and_renamed_mapping_is_safe_and_root_is_not_needed(tmp_path):
    def staged(afterwards):
        return lambda: (afterwards(stored("g", len(NEW))), os.rename("g", "f"), flush("."))

    def attempt(folder):
        return [
            within_bound(Script(body, lambda: put("f", OLD), check=is_whole), folder, fault)
            for body, fault in [
                (staged(mmap.mmap.flush), Fault.KILL),
                (staged(mmap.mmap.flush), Fault.POWER_CUT),
                (staged(mmap.mmap.close), Fault.POWER_CUT),
                (lambda: stored().flush(), Fault.KILL),
            ]
        ]

    def is_whole(files):
        return files["f"] in (OLD, NEW)

    expected = [Verdict.INTACT, Verdict.INTACT, Verdict.FAILED, Verdict.FAILED]
    assert attempt(tmp_path) == as_ordinary_user(attempt) == expected
