import errno
import fcntl
import os
import stat

import pytest

from durabench.checkpoint import files
from durabench.checkpoint.io import siblings
from durabench.checkpoint.io.replace import replacing
from durabench.system.processes.children import call_forked
from tests.checkpoint.watching import watched


def write(path, data=b"new"):
    with replacing(path) as file:
        file.write(data)


def test_the_old_file_stands_until_the_block_ends_well(tmp_path):
    path = tmp_path / "index.json"
    write(path, b"old")

    def give_up():
        with replacing(path) as file:
            file.write(b"new")
            file.flush()
            assert path.read_bytes() == b"old"
            raise KeyError

    with pytest.raises(KeyError):
        give_up()
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["index.json"])


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600), (0o002, 0o664)])
def test_a_new_file_honours_the_umask(tmp_path, umask, mode):
    call_forked(lambda: (os.umask(umask), write(tmp_path / "a")), 60)
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == mode


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o444])
def test_a_replaced_file_keeps_its_mode_and_owner(tmp_path, mode):
    path = tmp_path / "a"
    path.touch()
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    before = path.stat()
    write(path)
    after = path.stat()
    assert after.st_ino != before.st_ino
    for field in ("st_mode", "st_uid", "st_gid"):
        assert getattr(after, field) == getattr(before, field)


def test_a_symlink_is_followed_even_to_a_file_that_is_not_there_yet(tmp_path):
    (tmp_path / "link").symlink_to("far/a")
    for data in (b"first", b"second"):
        write(tmp_path / "link", data)
        assert (tmp_path / "link").is_symlink()
        assert (tmp_path / "far" / "a").read_bytes() == data


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    causes = {
        "pipe": errno.EINVAL,
        "loop": errno.ELOOP,
        "folder": errno.EISDIR,
        "new/": errno.EISDIR,
        "file/a": errno.ENOTDIR,
    }
    for name, code in causes.items():
        with pytest.raises(OSError, match=rf"Errno {code}\]"):
            write(f"{tmp_path}/{name}")
    assert sorted(os.listdir(tmp_path)) == ["file", "folder", "loop", "pipe"]


def test_the_longest_name(tmp_path):
    path = tmp_path / ("é" * 127)
    write(path)
    assert path.read_bytes() == b"new"


def test_each_new_directory_is_flushed_into_its_parent(tmp_path):
    calls, _ = watched(tmp_path, lambda: write(tmp_path / "a" / "b" / "c"))
    steps = [(call.action, *call.paths) for call in calls]
    assert steps[:4] == [("mkdir", "a"), ("flush", "."), ("mkdir", "a/b"), ("flush", "a")]
    assert steps[-1] == ("flush", "a/b")


def test_a_directory_that_could_not_be_flushed_is_not_left_to_be_trusted(tmp_path):
    def fails():
        with pytest.raises(OSError, match="Input/output"):
            write(tmp_path / "a" / "b")

    watched(tmp_path, fails, lambda _, call: errno.EIO if call.action == "flush" else 0)
    assert not os.listdir(tmp_path)


def test_a_live_writers_sibling_is_left_alone(tmp_path):
    with replacing(tmp_path / "a") as file:
        file.write(b"slow")
        (sibling,) = tmp_path.iterdir()
        os.utime(sibling, (0, 0))
        write(tmp_path / "a")
        call_forked(lambda: write(tmp_path / "b"), 60)
    assert (tmp_path / "a").read_bytes() == b"slow"


def test_another_hosts_sibling_is_cleared_only_once_it_is_old(tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "another-host")
        sibling, lock = siblings.create(tmp_path, 0o600)
    siblings.release(lock)
    users = tmp_path / ".durabench-notes.tmp"
    users.touch()
    write(tmp_path / "a")
    assert sibling.exists()
    for path in (sibling, users):
        os.utime(path, (0, 0))
    write(tmp_path / "a")
    assert sorted(os.listdir(tmp_path)) == [users.name, "a"]


@pytest.mark.parametrize(
    ("code", "falls_back"), [(0, False), (errno.ENOTSUP, True), (errno.EIO, False)]
)
def test_macos_gets_the_full_flush_and_no_retry_after_a_failure(monkeypatch, code, falls_back):
    calls = []

    def full_flush(descriptor, command):
        calls.append(command)
        if code:
            raise OSError(code, "")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_flush)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    if code == errno.EIO:
        with pytest.raises(OSError, match="Errno 5"):
            files.flush_file(-1)
    else:
        files.flush_file(-1)
    assert calls == [51, "fsync"][: 1 + falls_back]
