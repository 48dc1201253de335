import errno
import os
import resource
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import durabench
from durabench.checkpoint.io import memory
from durabench.checkpoint.writer import last_receipt
from durabench.system.linux.cache import cached_pages
from durabench.system.processes.children import call_forked
from tests.checkpoint.states import described, noise
from tests.checkpoint.watching import watched
from tests.support.small_mounts import small_tmpfs

OLD, NEW = {"weight": noise(100)}, {"weight": noise(9 << 20, 1)}


@pytest.fixture
def path(tmp_path):
    durabench.save(OLD, tmp_path / "a.pt")
    return tmp_path / "a.pt"


def holds(path, state):
    # In torch 2.6, a parallel operation such as torch.equal hangs in a forked child.
    loaded, saved = durabench.load(path)["weight"].numpy(), state["weight"].numpy()
    return loaded.dtype == saved.dtype and np.array_equal(loaded, saved)


def attempt(path):
    """The errno that the save raised, and how many descriptors and threads it left."""
    descriptors, threads, code = len(os.listdir("/dev/fd")), threading.active_count(), None
    try:
        durabench.save(NEW, path)
    except OSError as error:
        code = error.errno if str(path.parent) in str(error) else "names no file"
    return code, len(os.listdir("/dev/fd")) - descriptors, threading.active_count() - threads


def test_writes_then_flushes_then_renames_then_flushes_the_directory(path):
    calls, _ = watched(path.parent, lambda: durabench.save(NEW, path))
    actions = [call.action for call in calls]
    assert actions.count("write") == 3
    assert actions[-6:] == ["resize", "flush", "close", "rename", "close", "flush"]
    assert calls[-1].paths == (".",)


def test_an_error_at_any_call_is_raised_and_leaves_one_whole_file(path):
    actions = [call.action for call in watched(path.parent, lambda: attempt(path))[0]]
    for failing, action in enumerate(actions):
        durabench.save(OLD, path)
        calls, output = watched(
            path.parent, lambda: attempt(path), lambda n, _, at=failing: errno.EIO if n == at else 0
        )
        # A close that is failed here never runs, where a real one frees the descriptor even so.
        assert output == str((errno.EIO, int(action == "close"), 0)), calls[failing]
        assert holds(path, NEW if failing > actions.index("rename") else OLD)
        assert os.listdir(path.parent) == ["a.pt"]
        assert "flush" not in [call.action for call in calls[failing + 1 :]]


@pytest.mark.parametrize("action", ["write", "flush", "rename"])
def test_the_next_save_clears_what_a_kill_left(path, action):
    watched(path.parent, lambda: attempt(path), lambda _, c: "kill" if c.action == action else 0)
    assert holds(path, OLD)
    assert len(os.listdir(path.parent)) == 2
    durabench.save(NEW, path.with_name("b.pt"))
    assert sorted(os.listdir(path.parent)) == ["a.pt", "b.pt"]


def test_ctrl_c_leaves_the_old_file_and_nothing_else(path):
    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            durabench.save(NEW, path)
        return threading.active_count()

    sent = []

    def interrupt_once(number, call):
        if call.action == "write" and not sent:
            sent.append(os.kill(call.notification.thread_id, signal.SIGINT))
        return 0

    assert watched(path.parent, interrupted, interrupt_once)[1] == "1"
    assert holds(path, OLD)
    assert os.listdir(path.parent) == ["a.pt"]


def io_mode_of_save(state, path):
    durabench.save(state, path)
    return last_receipt().io_mode


def test_a_full_disk(tmp_path):
    with small_tmpfs(tmp_path / "small") as folder:
        assert io_mode_of_save(OLD, folder / "a.pt") == "buffered"
        assert attempt(folder / "a.pt") == (errno.ENOSPC, 0, 0)
        assert holds(folder / "a.pt", OLD)
        assert os.listdir(folder) == ["a.pt"]


def test_a_short_write_is_not_taken_for_a_whole_one(path):
    state = {"weight": noise(2 << 20)}

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(OSError, match="too large"):
            durabench.save(state, path)

    call_forked(limited, 60)
    assert holds(path, OLD)


def test_direct_means_that_the_cache_was_bypassed(path):
    if io_mode_of_save(NEW, path) != "direct":
        pytest.skip("This filesystem has no direct I/O.")
    with path.open("rb") as file:
        assert cached_pages(file.fileno()) <= 16
        file.read()
        assert cached_pages(file.fileno()) > 16


def test_falls_back_where_direct_writes_and_allocation_are_refused(path):
    refused = []

    def refuse(number, call):
        if call.action == "write" and not refused:
            refused.append(call)
            return errno.EINVAL
        return errno.EOPNOTSUPP if call.notification.name == "fallocate" else 0

    if io_mode_of_save(OLD, path) != "direct":
        pytest.skip("This filesystem has no direct I/O.")
    assert watched(path.parent, lambda: io_mode_of_save(NEW, path), refuse)[1] == "buffered"
    assert holds(path, NEW)


def test_what_cannot_be_saved_touches_nothing(tmp_path):
    with pytest.raises(TypeError, match="pickle"):
        durabench.save({"lock": threading.Lock()}, tmp_path / "new" / "a.pt")
    with pytest.raises(TypeError, match="Give a path, or a file object"):
        durabench.save(OLD, 7)
    assert not os.listdir(tmp_path)


def test_threads_saving_to_one_name_leave_one_whole_file(path):
    states = [{"weight": noise(5 << 20, seed)} for seed in range(4)]
    done = []
    threads = [
        threading.Thread(target=lambda state=state: done.append(durabench.save(state, path)))
        for state in states
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(done) == 4
    assert sum(holds(path, state) for state in states) == 1
    assert os.listdir(path.parent) == ["a.pt"]


def test_a_process_that_has_saved_can_fork_and_save(path):
    assert attempt(path) == (None, 0, 0)
    durabench.save(OLD, path)
    assert call_forked(lambda: (attempt(path), holds(path, NEW)), 60) == ((None, 0, 0), True)


def test_the_route_for_accelerators_writes_the_same_file(path, monkeypatch):
    """With host tensors: it checks the offsets, and nothing of CUDA."""
    state = [noise(0), noise(77), NEW["weight"][5:]]
    monkeypatch.setattr(memory, "host_address", lambda storage: None)
    monkeypatch.setattr(
        "durabench.checkpoint.format.pickling.CapturedObject.on_host", lambda self: False
    )
    durabench.save(state, path)
    with durabench.BackgroundSaver() as saver:
        saver.save(state, path.with_name("b.pt"))
    assert described(torch.load(path)) == described(state)
    assert path.read_bytes() == path.with_name("b.pt").read_bytes()


def test_importing_the_package_does_not_import_torch():
    code = (
        "import sys, durabench; assert 'save' in dir(durabench); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
