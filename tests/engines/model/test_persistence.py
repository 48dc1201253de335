"""Each persistence rule, beside the control that shows what is lost without it."""

import ctypes
import mmap
import os
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durabench.engines.model.contents import FileContents
from durabench.engines.model.persistence import History
from durabench.engines.model.trace import (
    CallTrace,
    DirectoryChange,
    DirectoryEntry,
    Flush,
    Node,
    Operation,
    Resize,
    Write,
)
from durabench.records.verdicts import Fault
from tests.engines.model.subjects import PAGE, Script, explored, findings, flush, put

LIBC = ctypes.CDLL(None)
OLD, NEW = b"o" * 3 * PAGE, b"n" * 3 * PAGE


def held(script, name):
    return {files.get(name, "absent") for files in script.after()}


def old_file():
    put("f", OLD)


def test_unflushed_data_may_be_missing_zeroed_or_partly_written(tmp_path):
    found = held(explored(tmp_path, lambda: put("f", NEW), old_file), "f")
    assert {OLD, b"", bytes(3 * PAGE), NEW[:PAGE] + bytes(PAGE) + NEW[:PAGE], NEW} <= found
    assert held(explored(tmp_path, lambda: put("f", NEW, sync=True), old_file), "f") == {NEW}


def test_a_write_in_place_leaves_old_pages_and_never_zeros(tmp_path):
    found = held(
        explored(tmp_path, lambda: os.write(os.open("f", os.O_WRONLY), NEW), old_file), "f"
    )
    assert NEW[:PAGE] + OLD[:PAGE] + NEW[:PAGE] in found
    assert all(len(data) == len(OLD) and 0 not in data for data in found)


def test_a_kill_undoes_nothing_but_may_stop_inside_a_write(tmp_path):
    script = explored(tmp_path, lambda: put("f", NEW), old_file, Fault.KILL)
    assert held(script, "f") == {NEW}
    torn = {files["f"] for _, files in script.seen} - {OLD, b"", NEW}
    assert torn
    assert torn <= {NEW[:PAGE], NEW[: 2 * PAGE]}


def sync_file_range(file):
    assert LIBC.sync_file_range(file, ctypes.c_long(0), ctypes.c_long(0), 7) == 0


@pytest.mark.parametrize(
    ("flags", "afterwards", "kept"),
    [
        (0, os.fsync, True),
        (0, os.fdatasync, True),
        (0, lambda _: flush("f"), True),
        (os.O_SYNC, os.close, True),
        (os.O_DSYNC, os.close, True),
        (0, os.close, False),
        (os.O_DIRECT, os.close, False),
        (0, sync_file_range, False),
        (0, lambda _: flush("."), False),
    ],
)
def test_what_flushes_data(tmp_path, flags, afterwards, kept):
    def body():
        aligned = mmap.mmap(-1, len(NEW))
        aligned[:] = NEW
        file = os.open("f", os.O_WRONLY | os.O_TRUNC | flags)
        os.write(file, aligned)
        afterwards(file)

    found = held(explored(tmp_path, body, old_file), "f")
    assert found == {NEW} if kept else {OLD, NEW} < found


def test_a_synchronous_write_flushes_no_other(tmp_path):
    def body():
        os.write(os.open("f", os.O_WRONLY), NEW[:PAGE])
        os.pwrite(os.open("f", os.O_WRONLY | os.O_DSYNC), NEW[:PAGE], 2 * PAGE)

    found = held(explored(tmp_path, body, old_file), "f")
    assert {(data[:1], data[-1:]) for data in found} == {(b"o", b"n"), (b"n", b"n")}


@pytest.mark.parametrize(("call", "modes"), [(os.fsync, {0o600}), (os.fdatasync, {0o600, 0o644})])
def test_only_fsync_keeps_a_mode(tmp_path, call, modes):
    def body():
        os.chmod("f", 0o600)
        call(os.open("f", os.O_RDONLY))

    def setup():
        old_file()
        os.chmod("f", 0o644)

    script = explored(tmp_path, body, setup, look=lambda d: (d / "f").stat().st_mode & 0o777)
    assert set(script.after()) == modes


@pytest.mark.parametrize(("flushed", "expected"), [("f", {NEW, "absent"}), (".", {NEW})])
def test_a_new_name_belongs_to_its_directory(tmp_path, flushed, expected):
    script = explored(tmp_path, lambda: (put("f", NEW, sync=True), flush(flushed)))
    assert held(script, "f") == expected


@pytest.mark.parametrize("sync", [True, False])
def test_a_rename_is_atomic_and_does_not_wait_for_data(tmp_path, sync):
    def body():
        put("new", NEW, sync)
        os.rename("new", "f")
        flush(".")

    found = {files["f"] for _, files in explored(tmp_path, body, old_file).seen}
    assert found == {OLD, NEW} if sync else {OLD, NEW, b""} < found


@pytest.mark.parametrize(("flushed", "places"), [("to", {"to/f"}), (".", {"f", "to/f"})])
def test_a_move_is_kept_by_the_directory_that_gains_the_name(tmp_path, flushed, places):
    def body():
        os.rename("f", "to/f")
        flush(flushed)

    script = explored(tmp_path, body, lambda: (old_file(), os.mkdir("to")))
    assert {tuple(set(files) - {"to"}) for files in script.after()} == {(p,) for p in places}


@pytest.mark.parametrize("inner_flush", [True, False])
def test_a_renamed_directory_needs_its_own_flush(tmp_path, inner_flush):
    def body():
        os.mkdir("new")
        put("new/f", NEW, sync=True)
        flush("new" if inner_flush else ".")
        os.rename("new", "d")
        flush(".")

    assert held(explored(tmp_path, body), "d/f") == ({NEW} if inner_flush else {NEW, "absent"})


@pytest.mark.parametrize("between", [True, False])
def test_a_delete_may_overtake_a_create(tmp_path, between):
    def body():
        put("g", NEW, sync=True)
        flush("." if between else "g")
        os.unlink("f")
        flush(".")

    assert ({} in [files for _, files in explored(tmp_path, body, old_file).seen]) is not between


def test_changes_to_one_name_keep_their_order(tmp_path):
    script = explored(tmp_path, lambda: (os.rename("f", "backup"), put("f", NEW)), old_file)
    assert all(OLD in files.values() for _, files in script.seen)
    assert {"f": OLD} in script.after()


def test_what_was_moved_out_does_not_go_with_its_directory(tmp_path):
    def body():
        os.rename("d/f", "f")
        os.rmdir("d")

    script = explored(tmp_path, body, lambda: (os.mkdir("d"), put("d/f", OLD)))
    assert {tuple(sorted(files)) for files in script.after()} == {("d", "d/f"), ("d", "f"), ("f",)}


@pytest.mark.parametrize("history", ["flushed", "unflushed", "written again"])
def test_a_file_moved_in_brings_its_flush_with_it(tmp_path, history):
    def body():
        put(tmp_path / "staged", NEW, sync=history != "unflushed")
        if history == "written again":
            put(tmp_path / "staged", NEW)
        os.rename(tmp_path / "staged", "f")
        flush(".")

    found = held(explored(tmp_path, body, old_file), "f")
    assert found == {NEW} if history == "flushed" else {NEW, b""} < found


@pytest.mark.parametrize("waits", [True, False])
def test_a_promise_counts_from_when_it_is_printed(tmp_path, waits):
    def save():
        put("f", NEW)
        go.wait()
        flush("f")

    def body():
        worker = threading.Thread(target=save)
        worker.start()
        if waits:
            go.set()
            worker.join()
        script.say("saved")
        time.sleep(0.01)
        go.set()
        worker.join()

    go, script = threading.Event(), Script(body, old_file)
    findings(script, tmp_path)
    assert ({files["f"] for files in script.after("saved")} == {NEW}) is waits


def history_of(*changes):
    nodes = (Node("directory", 0o755, 0), Node("file", 0o644, 0))
    return History(CallTrace(nodes, tuple(map(Operation, changes)), start=0))


def test_a_flush_covers_only_what_had_finished_when_it_began():
    history = history_of(Write(1, 0, 1, 0), Write(1, 1, 1, 1), Flush(1, began_at=1))
    assert history.pending_edits(2) == {1: [0, 1]}
    assert history.pending_edits(3) == {1: [1]}


def test_a_flush_of_the_filesystem_covers_everything():
    history = history_of(
        DirectoryChange((DirectoryEntry(0, b"f", 1),)), Write(1, 0, 1, 0), Flush(None, began_at=2)
    )
    assert history.pending([0, 1], 2) == [0, 1]
    assert history.pending([0, 1], 3) == []


def test_states_that_differ_only_in_file_times_are_both_judged(tmp_path):
    def setup():
        for seconds, name in enumerate(("older", "newer"), start=1):
            put(name, OLD)
            os.utime(name, (seconds, seconds))

    def rewrite_older(sync):
        with open("older", "r+b", buffering=0) as file:
            file.write(OLD)
            if sync:
                os.fsync(file.fileno())

    def load_newest(directory):
        newest = max(directory.iterdir(), key=lambda path: path.stat().st_mtime_ns)
        return newest.name, newest.read_bytes()

    def loaded(sync):
        script = explored(tmp_path, lambda: rewrite_older(sync), setup, look=load_newest)
        return set(script.after())

    assert {("older", OLD), ("newer", OLD)} <= loaded(sync=False)
    assert loaded(sync=True) == {("older", OLD)}


SMALL = st.integers(0, 24)
CHANGES = st.one_of(
    st.builds(Write, st.just(1), SMALL, st.integers(1, 24), st.none() | SMALL),
    st.builds(Resize, st.just(1), SMALL),
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(CHANGES, max_size=10))
def test_contents_agree_with_a_plain_array(changes):
    data, expected = bytes(range(1, 50)), bytearray()
    for change in changes:
        if isinstance(change, Resize):
            expected = expected[: change.size_bytes].ljust(change.size_bytes, b"\0")
            continue
        start, end = change.offset_bytes, change.offset_bytes + change.size_bytes
        if change.source_bytes is None:
            expected[start:end] = bytes(len(expected[start:end]))
        else:
            expected = expected.ljust(end, b"\0")
            expected[start:end] = data[change.source_bytes :][: change.size_bytes]
    contents = FileContents(changes)
    found = bytearray(contents.size_bytes)
    for start, end, _, source in contents.extents:
        found[start:end] = data[source : source + end - start]
    assert found == expected
