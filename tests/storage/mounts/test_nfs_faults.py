"""What each fault does to files on the kernel's NFS, and that the guests leave nothing behind."""

import ctypes
import fcntl
import mmap
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.sizes import KIB, MIB
from durabench.storage.mounts.nfs import NFS
from durabench.storage.mounts.service import OUTAGE_S, ServiceSettings
from durabench.storage.mounts.table import parse_service
from durabench.system.linux.libc import LIBC
from durabench.system.linux.mount_table import mount_table
from durabench.system.linux.mounts import keep_mounts_private
from durabench.system.processes.children import forked
from tests.support.served import require_service, served

OLD, NEW = b"old." * 16 * KIB, b"new." * 16 * KIB
WAIT_S = 60


def written(path, data=NEW):
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    os.write(descriptor, data)
    return descriptor


def close_dead(*descriptors):
    for descriptor in descriptors:
        with suppress(OSError):
            os.close(descriptor)


def replace_durably(folder):
    descriptor = written(folder / "staged")
    os.fsync(descriptor)
    os.close(descriptor)
    os.replace(folder / "staged", folder / "file")
    directory = os.open(folder, os.O_RDONLY)
    os.fsync(directory)
    os.close(directory)


def cut(service, after_commit=False):
    service.kill_client()
    service.cut_power(after_commit)
    service.start_client()


def guests_of(pid):
    return [p for p in psutil.Process(pid).children(recursive=True) if p.name() == "linux.uml"]


def test_a_new_client_keeps_even_its_first_unflushed_file_to_itself(tmp_path):
    with served("nfs", tmp_path) as service:
        descriptor = written(service.point / "first", NEW[: 4 * KIB])
        time.sleep(0.3)
        service.kill_client()
        close_dead(descriptor)
        service.start_client()
        assert (service.point / "first").read_bytes() == b""


def test_client_loss_takes_only_what_was_neither_flushed_nor_closed(tmp_path):
    with served("nfs", tmp_path) as service:
        at = service.point
        (at / "closed").write_bytes(NEW)
        flushed, left_open = written(at / "flushed"), written(at / "open")
        os.fsync(flushed)
        synchronous = os.open(at / "synchronous", os.O_WRONLY | os.O_CREAT | os.O_DSYNC)
        os.write(synchronous, NEW)
        # None of these may write the open file back.
        assert os.fstat(left_open).st_size == (at / "open").stat().st_size == len(NEW)
        assert os.pread(left_open, len(NEW), 0) == NEW
        assert "open" in os.listdir(at)
        # Nor does unmapping, after the file was closed.
        (at / "mapped").write_bytes(OLD)
        with (at / "mapped").open("r+b") as file:
            address = map_shared(file.fileno(), len(OLD))
        ctypes.memmove(address, NEW, len(NEW))
        LIBC.munmap(ctypes.c_void_p(address), len(OLD))
        assert (at / "mapped").read_bytes() == NEW

        service.kill_client()
        with pytest.raises(OSError, match=r"not connected|connection abort"):
            os.fsync(left_open)
        close_dead(flushed, left_open, synchronous)
        service.start_client()

        found = {path.name: path.read_bytes() for path in at.iterdir()}
        kept = dict.fromkeys(("closed", "flushed", "synchronous"), NEW)
        assert found == {**kept, "open": b"", "mapped": OLD}


def map_shared(descriptor, length):
    """Python's own mapping holds a duplicate descriptor, whose close would write the file back."""
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    return call(None, length, protection, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))


@pytest.mark.parametrize(
    ("export", "survivor"), [("sync", NEW), ("async", OLD)], ids=["sync", "async"]
)
def test_only_a_sync_export_keeps_a_flushed_rename_through_a_power_cut(export, survivor, tmp_path):
    with served(f"nfs:{export}", tmp_path) as service:
        (service.point / "file").write_bytes(OLD)
        service.flush_server()
        replace_durably(service.point)
        cut(service)
        assert os.listdir(service.point) == ["file"]
        assert (service.point / "file").read_bytes() == survivor


@pytest.mark.long
def test_a_commit_before_the_cut_keeps_names_without_their_data(tmp_path):
    with served("nfs:async", tmp_path) as service:
        for after_commit, survivors in [(False, {}), (True, {"file": b""})] * 2:
            (service.point / "file").write_bytes(NEW)
            cut(service, after_commit)
            assert {path.name: path.read_bytes() for path in service.point.iterdir()} == survivors
            (service.point / "file").unlink(missing_ok=True)
            service.flush_server()


def test_a_hard_mount_waits_for_a_dropped_link(tmp_path):
    with served("nfs", tmp_path) as service:
        descriptor = written(service.point / "file")
        began_s = time.monotonic()
        service.drop_link(OUTAGE_S)
        os.close(descriptor)
        assert time.monotonic() - began_s >= OUTAGE_S
        service.kill_client()
        service.start_client()
        assert (service.point / "file").read_bytes() == NEW


@pytest.mark.long
def test_a_soft_mount_reports_a_dropped_link_at_close(tmp_path):
    with served("nfs:soft", tmp_path) as service:
        descriptor = written(service.point / "file")
        service.drop_link(WAIT_S)
        with pytest.raises(OSError, match="Input/output error"):
            os.close(descriptor)


@pytest.mark.long
def test_a_full_export_fails_the_save(tmp_path):
    with served("nfs", tmp_path, room_bytes=0) as service:
        with pytest.raises(OSError, match="No space"):
            (service.point / "file").write_bytes(bytes(600 * MIB))
        (service.point / "file").unlink()
        (service.point / "file").write_bytes(NEW)


@pytest.mark.long
def test_a_new_client_need_not_wait_for_the_locks_of_the_dead_one(tmp_path):
    with served("nfs", tmp_path) as service:
        for _ in range(3):
            descriptor = written(service.point / "lock")
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with (service.point / "lock").open("r+b") as rival, pytest.raises(BlockingIOError):
                fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
            service.kill_client()
            close_dead(descriptor)
            service.start_client()
        service.flush_server()
        assert service.evict_server()


@pytest.mark.long
def test_a_guest_that_dies_by_itself_is_reported_and_hangs_nothing(tmp_path):
    with served("nfs", tmp_path) as service:
        for guest in guests_of(os.getpid()):
            with suppress(psutil.NoSuchProcess):
                guest.kill()
        with pytest.raises(OSError, match=r"not connected|connection abort"):
            os.listdir(service.point)
        with pytest.raises(UntestableError, match="The NFS server ended"):
            service.flush_server()
        with pytest.raises(UntestableError, match="The NFS client ended"):
            service.kill_client()


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_no_guest_outlives_durabench(number, tmp_path):
    require_service("nfs")
    folder = tmp_path / "a folder, with a space"
    folder.mkdir()

    def hold(channel):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if number == signal.SIGKILL:
            keep_mounts_private()
        with NFS.start(ServiceSettings(folder, ("sync",), MIB, True)) as service:
            cut(service)
            channel.send("running")
            time.sleep(WAIT_S)

    with forked(hold) as child:
        child.receive(WAIT_S)
        assert guests_of(child.pid)
        processes = psutil.Process(child.pid).children(recursive=True)
        os.kill(child.pid, number)
        deadline_s = time.monotonic() + WAIT_S
        while not child.exited() or any(map(is_alive, processes)):
            assert time.monotonic() < deadline_s
            time.sleep(0.05)
    assert not [mount for mount in mount_table() if mount.point.is_relative_to(tmp_path)]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("text", "spelling"),
    [("nfs", "nfs:sync"), ("nfs:hard", "nfs:sync"), ("nfs:soft,async", "nfs:async,soft")],
)
def test_options_have_one_spelling(text, spelling):
    assert str(parse_service(text)) == spelling


@pytest.mark.parametrize(
    ("text", "message"),
    [("nfs:vers=3", "no option"), ("nfs:sync,async", "both sync"), ("nfs:soft,hard", "both hard")],
)
def test_other_options_are_refused(text, message):
    with pytest.raises(BadInputError, match=message):
        parse_service(text)
