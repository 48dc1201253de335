import os
import subprocess
import sys
import threading
import time
import weakref
from contextlib import contextmanager

import pytest
import torch

import durabench
from durabench import BackgroundSaver
from durabench.checkpoint.io import new_files, siblings
from durabench.checkpoint.runtime.gil_pacing import GilPacer
from durabench.system.processes.children import call_forked
from tests.checkpoint.states import described, noise


@contextmanager
def stalled_disk(monkeypatch):
    """Saves stop at their first step on the disk until the block ends."""
    release, clear = threading.Event(), siblings.clear_abandoned
    monkeypatch.setattr(
        siblings, "clear_abandoned", lambda folder: (release.wait(60), clear(folder))
    )
    try:
        yield
    finally:
        release.set()


@pytest.fixture
def bad_path(tmp_path):
    (tmp_path / "file").touch()
    return tmp_path / "file" / "a.pt"


def test_the_file_holds_the_state_as_it_was_at_the_call(tmp_path, monkeypatch):
    state = {"large": noise(17 << 20), "small": noise(99), "steps": [1]}
    expected = described(state)
    monkeypatch.chdir(tmp_path)
    with BackgroundSaver() as saver, stalled_disk(monkeypatch):
        future = saver.save(state, "a.pt")
        state["large"].zero_()
        state["small"].resize_(3, 3).zero_()
        state["steps"].append(2)
        monkeypatch.chdir(tmp_path.parent)
        assert not future.cancel()
        assert not future.done()
    assert described(durabench.load(tmp_path / "a.pt")) == expected != described(state)


def test_a_save_in_flight_does_not_keep_the_tensors_alive(tmp_path, monkeypatch):
    with BackgroundSaver() as saver, stalled_disk(monkeypatch):
        tensor = noise(99)
        storage = weakref.ref(tensor.untyped_storage())
        saver.save([tensor], tmp_path / "a.pt")
        del tensor
        assert storage() is None


def test_only_so_many_are_in_flight_and_they_finish_in_order(tmp_path, monkeypatch):
    finished, path = [], tmp_path / "a.pt"
    with BackgroundSaver(max_in_flight=2) as saver:
        third = threading.Thread(target=saver.save, args=(torch.tensor(2), path))
        with stalled_disk(monkeypatch):
            for step in range(2):
                future = saver.save(torch.tensor(step), path)
                future.add_done_callback(lambda _, step=step: finished.append(step))
            third.start()
            with pytest.raises(TimeoutError):
                saver.wait(0.1)
            assert third.is_alive()
        third.join(60)
    assert (finished, durabench.load(path).item()) == ([0, 1], 2)


def test_memory_is_reused_as_states_change_and_shows_nothing_stale(tmp_path):
    addresses = []
    with BackgroundSaver() as saver:
        for seed, sizes in enumerate([(3 << 20, 5), (3 << 20, 5), (7, 1 << 20, 0), (5 << 20,)]):
            state = [noise(size, seed) for size in sizes]
            saver.save(state, tmp_path / "a.pt").result(60)
            durabench.save(state, tmp_path / "b.pt")
            assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()
            addresses += [spare._buffer.address for spare in saver._spare_buffers]
    assert addresses[:3] == [addresses[0]] * 3


@pytest.mark.parametrize("then", ["save", "wait", "close"])
def test_a_failure_is_raised_once_by_whatever_comes_next(tmp_path, bad_path, then):
    saver = BackgroundSaver()
    future = saver.save(1, bad_path)
    assert isinstance(future.exception(60), NotADirectoryError)
    with pytest.raises(NotADirectoryError):
        saver.save(2, tmp_path / "a.pt") if then == "save" else getattr(saver, then)()
    saver.wait()
    if then != "close":
        saver.save(3, tmp_path / "a.pt")
        saver.close()
        assert durabench.load(tmp_path / "a.pt") == 3


def test_no_failure_hides_another(tmp_path, bad_path, monkeypatch):
    saver = BackgroundSaver(3)
    with stalled_disk(monkeypatch):
        for path in (tmp_path / "a.pt", bad_path, tmp_path):
            saver.save(0, path)
    with pytest.raises(NotADirectoryError, match="IsADirectoryError"):
        saver.close()


def test_bad_use_is_refused_at_once_and_costs_no_slot(tmp_path):
    with pytest.raises(ValueError, match="at least 1"):
        BackgroundSaver(0)
    with BackgroundSaver() as saver:
        with pytest.raises(TypeError, match="pickle"):
            saver.save(threading.Lock(), tmp_path / "a.pt")
        saver.save(1, tmp_path / "a.pt")
    with pytest.raises(RuntimeError, match="closed"):
        saver.save(2, tmp_path / "a.pt")


def test_a_callback_can_save_but_not_wait(tmp_path, monkeypatch):
    def callback(_):
        with pytest.raises(RuntimeError, match="callback"):
            saver.wait()
        saver.save(2, tmp_path / "b.pt")

    with BackgroundSaver() as saver:
        with stalled_disk(monkeypatch):
            saver.save(1, tmp_path / "a.pt").add_done_callback(callback)
        saver.wait(60)
    assert durabench.load(tmp_path / "b.pt") == 2


def test_a_fork_during_a_save_disturbs_neither_side(tmp_path, monkeypatch):
    state, flush = [noise(5 << 20)], new_files.flush_file
    reached, release = threading.Event(), threading.Event()

    def in_child():
        new_files.flush_file = flush
        saver.save(state, tmp_path / "child.pt")
        saver.close()

    monkeypatch.setattr(
        new_files, "flush_file", lambda fd: (reached.set(), release.wait(60), flush(fd))
    )
    with BackgroundSaver() as saver:
        saver.save(state, tmp_path / "parent.pt")
        assert reached.wait(60)
        call_forked(in_child, 60)
        release.set()
    for name in ("parent.pt", "child.pt"):
        assert described(durabench.load(tmp_path / name)) == described(state)


def test_exit_finishes_the_saves_and_fails_if_one_was_lost(tmp_path, bad_path):
    # Forked after the import, which is most of the time that an interpreter takes.
    code = """
import atexit, os, sys, torch, durabench
durabench.BackgroundSaver
for name in ("good.pt", "file/lost.pt"):
    if not os.fork():
        atexit.register(durabench.save, torch.ones(3 << 20), "at-exit.pt")
        atexit.register(print, "handlers ran")
        durabench.BackgroundSaver().save(torch.ones(5 << 20), name)
        sys.exit()
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
os._exit(0)
"""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["handlers ran", "0", "handlers ran", "1"]
    assert "NotADirectoryError" in done.stderr
    assert durabench.load(tmp_path / "good.pt").all()
    assert sorted(os.listdir(tmp_path)) == ["at-exit.pt", "file", "good.pt"]


@pytest.mark.parametrize("busy", [True, False])
def test_the_writer_rests_only_while_its_caller_runs(monkeypatch, busy):
    pacer, sleeps_s, cpu_s = GilPacer(), [], iter(range(1, 100))
    monkeypatch.setattr(time, "clock_gettime", lambda clock: next(cpu_s) * busy)
    monkeypatch.setattr(time, "sleep", sleeps_s.append)
    for _ in pacer.paced(range(20)):
        threading.Event().wait(0.001)
    assert (max(sleeps_s) > 0.001) is busy
