import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from durabench.system.linux.mount_table import mount_table
from durabench.system.processes.children import call_forked, forked
from durabench.system.scratch import folders as scratch
from durabench.system.scratch.folders import clear_leftovers, remove_tree, scratch_folder
from durabench.system.scratch.leftovers import release_under
from durabench.system.scratch.owners import OWNER_FILE
from tests.support.limited_fuse import limited_filesystem, server_command, wait_for_mount
from tests.support.small_mounts import call_unprivileged, small_tmpfs


@contextmanager
def another_run(parent, then=lambda: None):
    """Start a run that holds a scratch folder, and yield its process and directory. Kill it after."""

    def body(channel):
        with scratch_folder(parent) as work:
            (work / "checkpoint").write_bytes(b"x")
            channel.send((work, then()))
            time.sleep(60)

    with forked(body) as child:
        yield child, *child.receive(30)


def killed_run(parent):
    with another_run(parent) as (_, work, _):
        return work


def backing_files():
    names = ""
    for path in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            names += path.read_text()
    return names


def rewrite_mark(work, **changes):
    mark = work.parent / OWNER_FILE
    mark.write_text(json.dumps(json.loads(mark.read_text()) | changes))


def test_folder_is_empty_resolved_and_removed(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    with scratch_folder(tmp_path / "link") as work:
        assert work.parent.parent == (tmp_path / "real").resolve()
        assert work.parent.name.startswith(".durabench-")
        assert os.listdir(work) == []
        (work / "file").touch()
    assert os.listdir(tmp_path / "real") == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_folder_is_removed_on_an_error(tmp_path, error):
    with pytest.raises(error), scratch_folder(tmp_path):
        raise error
    assert os.listdir(tmp_path) == []


def test_ctrl_c_does_not_cut_the_clean_up_short(tmp_path):
    def interrupted_while_removing():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        scratch.remove_tree = lambda path: (signal.raise_signal(signal.SIGINT), remove_tree(path))
        with pytest.raises(KeyboardInterrupt), scratch_folder(tmp_path):
            pass

    call_forked(interrupted_while_removing, 30)
    assert os.listdir(tmp_path) == []


def test_a_run_is_cleared_once_it_is_dead_and_no_sooner(tmp_path):
    with another_run(tmp_path) as (_, work, _), scratch_folder(tmp_path) as ours:
        assert clear_leftovers(tmp_path) == []
        assert work.exists()
        assert ours.exists()
    (line,) = clear_leftovers(tmp_path)
    assert str(work.parent) in line
    assert os.listdir(tmp_path) == []


def test_a_surviving_child_does_not_keep_the_folder(tmp_path):
    def start_survivor():
        started, report = os.pipe()
        if (pid := os.fork()) == 0:
            os.write(report, b".")
            time.sleep(30)
            os._exit(0)
        os.read(started, 1)
        return pid

    with another_run(tmp_path, start_survivor) as (child, work, survivor):
        os.kill(child.pid, signal.SIGKILL)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        os.kill(survivor, 0)
        assert clear_leftovers(tmp_path)
        assert not work.exists()


def test_without_locks_the_process_tells(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with another_run(tmp_path) as (_, work, _):
        assert clear_leftovers(tmp_path) == []
    assert clear_leftovers(tmp_path)
    assert not work.exists()


def test_in_another_container_the_lock_tells(tmp_path):
    with another_run(tmp_path) as (_, work, _):
        rewrite_mark(work, pid_namespace="pid:[1]", pid=2**30)
        assert clear_leftovers(tmp_path) == []
    assert clear_leftovers(tmp_path)


def test_a_reused_process_id_does_not_keep_the_folder(tmp_path):
    rewrite_mark(killed_run(tmp_path), pid=os.getpid(), started="1")
    assert clear_leftovers(tmp_path)


def test_another_hosts_folder_is_cleared_only_on_a_local_filesystem(tmp_path):
    with limited_filesystem(tmp_path) as shared, small_tmpfs(tmp_path / "local") as local:
        for parent in (shared, local):
            rewrite_mark(killed_run(parent), host="elsewhere", boot="another")
        assert clear_leftovers(shared) == []
        assert clear_leftovers(local)
        killed_run(shared)
        assert len(clear_leftovers(shared)) == 1
        assert len(os.listdir(shared)) == 1


def test_look_alikes_are_left_alone(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    dead = killed_run(tmp_path / "elsewhere").parent
    (tmp_path / dead.name).symlink_to(dead)
    shutil.copytree(dead, tmp_path / ".durabench-copy")
    for name, mark in {
        "bare": None,
        "text": "mine",
        "list": "[]",
        "keys": "{}",
        "pipe": None,
    }.items():
        (tmp_path / f".durabench-{name}").mkdir()
        if mark:
            (tmp_path / f".durabench-{name}" / OWNER_FILE).write_text(mark)
    os.mkfifo(tmp_path / ".durabench-pipe" / OWNER_FILE)
    before = sorted(tmp_path.rglob("*"))
    assert clear_leftovers(tmp_path) == []
    assert sorted(tmp_path.rglob("*")) == before
    assert clear_leftovers(tmp_path / "elsewhere")


@pytest.mark.skipif(
    os.geteuid() != 0 or not os.path.exists("/dev/loop-control") or not shutil.which("mkfs.ext4"),
    reason="Needs root, loop devices and mkfs.ext4.",
)
def test_a_filesystem_on_a_loop_on_a_hung_fuse_mount_is_released(tmp_path):
    def run(*command):
        return subprocess.run(
            command, check=True, capture_output=True, text=True, timeout=30
        ).stdout

    parent = tmp_path / "with space"
    parent.mkdir()
    work = killed_run(parent)
    disk = f"disk{work.parent.name}"
    for name in ("backing", "fuse", "ext4"):
        (work / name).mkdir()
    run("mkfs.ext4", "-q", work / "backing" / disk, "8M")
    server = subprocess.Popen(server_command(work / "backing", work / "fuse", lifetime_s=60))
    try:
        wait_for_mount(work / "fuse", server)
        loop = run("losetup", "--find", "--show", work / "fuse" / disk).strip()
        run("mount", loop, work / "ext4")
        (work / "ext4/dirty").write_bytes(b"x" * 100_000)
        assert disk in backing_files()
        server.send_signal(signal.SIGSTOP)
        lines = "\n".join(call_forked(lambda: clear_leftovers(parent), 30))
    finally:
        server.kill()
        server.wait(30)
        release_under(work)
    for thing in (f"loop device {loop}", f"mount {work}/fuse", f"mount {work}/ext4"):
        assert thing in lines
    assert os.listdir(parent) == []
    assert not [mount for mount in mount_table() if mount.point.is_relative_to(parent)]
    # Another test may get the same device number at once, so look for the file's unique name.
    deadline_s = time.monotonic() + 10
    while disk in backing_files():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def test_a_users_mount_bound_into_a_leftover_survives(tmp_path):
    with limited_filesystem(tmp_path) as theirs:
        (theirs / "precious").write_text("data")
        work = killed_run(tmp_path)
        subprocess.run(["mount", "--bind", theirs, work], check=True, timeout=30)
        assert clear_leftovers(tmp_path)
        assert not work.exists()
        assert (theirs / "precious").read_text() == "data"


def test_remove_tree_gets_past_permissions(open_path):
    def build_and_remove():
        root = open_path / "tree"
        (root / "sealed/read-only").mkdir(parents=True)
        (root / "sealed/read-only/file").touch(0o000)
        (root / "sealed/read-only").chmod(0o500)
        (root / "sealed").chmod(0o000)
        with pytest.raises(PermissionError):
            shutil.rmtree(root)
        remove_tree(root)
        remove_tree(root)

    call_unprivileged(build_and_remove)
    assert os.listdir(open_path) == []


def test_remove_tree_follows_no_link(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/precious").touch()
    (tmp_path / "ours").mkdir()
    for link in ("ours/link", "link"):
        (tmp_path / link).symlink_to(tmp_path / "theirs")
    remove_tree(tmp_path / "ours")
    remove_tree(tmp_path / "link")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["precious", "theirs"]


def test_remove_tree_enters_no_mount_even_of_the_same_filesystem(tmp_path):
    with small_tmpfs(tmp_path / "disk") as disk:
        for name in ("theirs", "ours/bound"):
            (disk / name).mkdir(parents=True)
        (disk / "theirs/precious").touch()
        (disk / "ours/other").touch()
        subprocess.run(["mount", "--bind", disk / "theirs", disk / "ours/bound"], check=True)
        with pytest.raises(OSError, match="mounted"):
            remove_tree(disk / "ours")
        assert (disk / "theirs/precious").exists()
        assert os.listdir(disk / "ours") == ["bound"]
