"""The bridge carries each call to the NFS mount, and brings back what NFS answered."""

import errno
import fcntl
import mmap
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from durabench.records.sizes import KIB, MIB
from durabench.system.processes.children import call_forked, forked, readable
from tests.support.served import served

WAIT_S = 60


@pytest.fixture(scope="module")
def point(tmp_path_factory):
    with served("nfs", tmp_path_factory.mktemp("nfs")) as service:
        yield service.point


@pytest.fixture
def at(point, request):
    folder = point / request.node.name
    folder.mkdir()
    return folder


def test_names(at):
    (at / "a").mkdir()
    (at / "a" / "file").write_bytes(b"data")
    (at / "a").rename(at / "b")
    os.link(at / "b" / "file", at / "hard")
    (at / "soft").symlink_to("b/file")
    assert os.readlink(at / "soft") == "b/file"
    assert (at / "soft").read_bytes() == b"data"
    assert (at / "hard").samefile(at / "b" / "file")
    assert (at / "hard").stat().st_nlink == 2
    with pytest.raises(OSError, match="not empty"):
        (at / "b").rmdir()
    with pytest.raises(FileExistsError):
        (at / "hard").touch(exist_ok=False)
    (at / "b" / "file").unlink()
    (at / "b").rmdir()
    assert {entry.name: entry.is_symlink() for entry in os.scandir(at)} == {
        "hard": False,
        "soft": True,
    }
    assert not (at / "soft").exists()


def test_a_listing_longer_than_one_reply(at):
    (at / "file").touch()
    names = {f"{number:0250}" for number in range(150)}
    for name in names:
        os.link(at / "file", at / name)
    assert sorted(os.listdir(at)) == sorted({"file", *names})


def test_attributes(at):
    path = at / "file"
    path.write_bytes(b"data")
    path.chmod(0o640)
    os.chown(path, 12, 34)
    os.truncate(path, 2)
    os.utime(path, ns=(10**18 + 1, 10**18 + 2))
    found = path.stat()
    assert (found.st_mode & 0o777, found.st_uid, found.st_gid, found.st_size) == (0o640, 12, 34, 2)
    assert (found.st_atime_ns, found.st_mtime_ns) == (10**18 + 1, 10**18 + 2)
    with path.open("ab") as file:
        file.write(b"!")
    assert path.read_bytes() == b"da!"
    assert path.stat().st_mtime_ns > found.st_mtime_ns
    with path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, MIB)
    assert path.read_bytes() == bytes(MIB)
    assert 64 * MIB < os.statvfs(at).f_bavail * os.statvfs(at).f_frsize < 1024 * MIB


def test_only_a_file_that_is_really_open_is_kept_under_a_hidden_name(at):
    (at / "closed").write_bytes(b"data")
    (at / "closed").unlink()
    assert os.listdir(at) == []
    with (at / "open").open("w+b", buffering=0) as file:
        (at / "open").unlink()
        file.write(b"data")
        os.ftruncate(file.fileno(), 3)
        os.fchmod(file.fileno(), 0o600)
        assert os.fstat(file.fileno()).st_size == 3
        assert os.pread(file.fileno(), 4, 0) == b"dat"
        assert [name[:4] for name in os.listdir(at)] == [".nfs"]


def test_loaders_that_map_the_file(at):
    state = {"weight": torch.arange(300_000.0)}
    torch.save(state, at / "state.pt")
    safetensors.torch.save_file(state, at / "state.safetensors")
    assert torch.load(at / "state.pt", mmap=True)["weight"].equal(state["weight"])
    assert safetensors.torch.load_file(at / "state.safetensors")["weight"].equal(state["weight"])
    with (at / "state.pt").open("r+b") as file, mmap.mmap(file.fileno(), 0) as shared:
        shared[:4] = b"mine"
        shared.flush()
    assert (at / "state.pt").read_bytes()[:4] == b"mine"


@pytest.mark.parametrize("flags", [0, os.O_DIRECT], ids=["buffered", "direct"])
def test_threads_write_at_once(at, flags):
    part_bytes = MIB + 4 * KIB
    parts = [os.urandom(part_bytes) for _ in range(4)]

    def write_all():
        descriptor = os.open(at / "file", os.O_WRONLY | os.O_CREAT | flags)
        with ThreadPoolExecutor(len(parts)) as pool:
            list(pool.map(lambda n: os.pwrite(descriptor, parts[n], n * part_bytes), range(4)))
        os.close(descriptor)

    call_forked(write_all, WAIT_S)
    assert (at / "file").read_bytes() == b"".join(parts)


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_a_lock_that_waits_holds_up_nothing_else(at, lock):
    def wait_for_lock(channel):
        with (at / "lock").open("r+b") as file:
            with pytest.raises(BlockingIOError):
                lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            channel.send("refused")
            lock(file, fcntl.LOCK_EX)
            channel.send("granted")

    def hold_lock(channel):
        with (at / "lock").open("w+b") as file:
            lock(file, fcntl.LOCK_EX)
            channel.send("held")
            channel.receive()

    with forked(hold_lock) as holder:
        holder.receive(WAIT_S)
        with forked(wait_for_lock) as killed, forked(wait_for_lock) as waiter:
            assert killed.receive(WAIT_S) == waiter.receive(WAIT_S) == "refused"
            (at / "other").write_bytes(b"data")
            assert not readable([waiter.channel.fileno(), killed.channel.fileno()], 0.2)
            killed.kill()
            assert killed.exited()
            holder.kill()
            assert waiter.receive(WAIT_S) == "granted"


def test_byte_ranges_are_locked_apart(at):
    layout = struct.Struct("=h6xqq8x")

    def in_the_way(first):
        with (at / "lock").open("r+b") as file:
            asked = layout.pack(fcntl.F_WRLCK, first, 1)
            return layout.unpack(fcntl.fcntl(file, fcntl.F_GETLK, asked))

    with (at / "lock").open("w+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 10, 5)
        assert call_forked(lambda: in_the_way(14), WAIT_S) == (fcntl.F_WRLCK, 5, 10)
        assert call_forked(lambda: in_the_way(15), WAIT_S)[0] == fcntl.F_UNLCK


def test_an_exclusive_flock_needs_a_file_open_for_writing_as_on_any_nfs(at):
    (at / "lock").touch()
    with (at / "lock").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        with pytest.raises(OSError, match=os.strerror(errno.EBADF)):
            fcntl.flock(file, fcntl.LOCK_EX)
