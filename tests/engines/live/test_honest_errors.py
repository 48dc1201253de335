"""An injected error takes away what a real one could, and nothing that was already durable."""

import errno
import fcntl
import os
import shutil
import time
from contextlib import suppress

import pytest

from durabench.engines.budget import Budget
from durabench.engines.live.engine import LiveEngine
from durabench.engines.live.flushed_copies import FlushedCopies
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault, Reason, Verdict
from durabench.system.linux.libc import AT_FDCWD, LIBC, checked
from durabench.system.syscalls import seccomp, table
from durabench.system.syscalls.interceptor import intercepted
from tests.engines.block.subjects import Replacing, flush
from tests.support.limited_fuse import limited_filesystem
from tests.support.searches import directory, found_by, outcomes, planned, verdict
from tests.support.small_mounts import small_tmpfs

SAFE = "rename+fsync+dirsync"
CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
RENAME_EXCHANGE = 2


def under_errors(save, scratch, timeout_s=30.0):
    """Fail each call of one save, which is given its directory and its data."""
    subject = Replacing(SAFE, 8 * KIB, steps=1)
    subject.save, subject.timeout_s = save, timeout_s
    only_required = Budget.by_default(optional_s=0)
    search = planned(LiveEngine(), subject, Fault.IO_ERROR, directory(scratch), only_required)
    return found_by(search)


def write_flushed(path, data):
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def publish(folder, data, flushed=True):
    write_flushed(folder / "new", data)
    os.replace(folder / "new", folder / "model")
    if flushed:
        flush(folder)


@pytest.mark.parametrize(
    ("flushed", "expected"), [(True, Verdict.INTACT), (False, Verdict.ROLLED_BACK)]
)
def test_a_failed_directory_flush_keeps_what_an_earlier_one_covered(tmp_path, flushed, expected):
    def save(folder, data):
        (folder / "old").touch()
        publish(folder, data, flushed)
        with suppress(OSError):
            (folder / "old").unlink()
            flush(folder)

    assert verdict(under_errors(save, tmp_path)) is expected


@pytest.mark.parametrize(("hidden", "expected"), [("logs", Verdict.INTACT), ("a", Verdict.LOST)])
def test_a_failed_flush_takes_the_names_of_its_own_folder_wherever_that_moves(
    tmp_path, hidden, expected
):
    def save(folder, data):
        for name in ("a", "logs"):
            (folder / name).mkdir()
            write_flushed(folder / name / "data", data)
            with suppress(OSError if name == hidden else KeyError):
                flush(folder / name)
        os.rename(folder / "a", folder / "b")
        flush(folder)
        os.symlink("b/data", folder / "link")
        os.replace(folder / "link", folder / "model")
        flush(folder)

    assert verdict(under_errors(save, tmp_path)) is expected


def test_a_folder_is_followed_through_an_exchange(tmp_path):
    def save(folder, data):
        for name in ("a", "b"):
            (folder / name).mkdir()
        write_flushed(folder / "a" / "data", data)
        with suppress(OSError):
            flush(folder / "a")
        names = [os.fsencode(folder / name) for name in ("a", "b")]
        checked(LIBC.renameat2(AT_FDCWD, names[0], AT_FDCWD, names[1], RENAME_EXCHANGE))
        os.symlink("b/data", folder / "link")
        os.replace(folder / "link", folder / "model")
        flush(folder)

    unsafe = [o.point for o in outcomes(under_errors(save, tmp_path)) if o.verdict.unsafe]
    assert [point.partition(" at ")[2] for point in unsafe] == ["fsync a in step 1"]


def test_a_deletion_is_taken_back_with_the_rename_that_followed_it(tmp_path):
    def save(folder, data):
        write_flushed(folder / "new", data)
        (folder / "model").unlink()
        shutil.move(folder / "new", folder / "model")
        with suppress(OSError):
            flush(folder)

    found = [o for o in outcomes(under_errors(save, tmp_path)) if "fsync . " in o.point]
    assert {(o.verdict, o.reason) for o in found} == {(Verdict.ROLLED_BACK, Reason.HID_ERROR)}


@pytest.mark.parametrize(
    ("open_flag", "head_flag", "tail_flag", "expected"),
    [
        (0, os.RWF_DSYNC, os.RWF_SYNC, Verdict.INTACT),
        (os.O_DSYNC, 0, 0, Verdict.INTACT),
        (0, 0, os.RWF_DSYNC, Verdict.LOST),
        (0, 0, 0, Verdict.LOST),
    ],
)
def test_a_synchronous_write_flushes_its_own_bytes(
    tmp_path, open_flag, head_flag, tail_flag, expected
):
    def save(folder, data):
        file = os.open(folder / "new", CREATE | open_flag)
        for start, flag in ((0, head_flag), (4 * KIB, tail_flag)):
            buffers = [data[start : start + KIB], data[start + KIB : start + 4 * KIB]]
            assert os.pwritev(file, buffers, start, flag) == 4 * KIB
        with suppress(OSError):
            os.close(file)
        os.replace(folder / "new", folder / "model")
        flush(folder)

    assert verdict(under_errors(save, tmp_path)) is expected


@pytest.mark.parametrize(
    ("hides", "expected"), [(KeyError, Verdict.INTACT), (OSError, Verdict.LOST)]
)
def test_syncfs_flushes_through_any_descriptor_and_loses_all_if_it_fails(tmp_path, hides, expected):
    def save(folder, data):
        file = os.open(folder / "new", CREATE)
        assert os.write(file, data) == len(data)
        with suppress(hides):
            checked(LIBC.syncfs(os.open(mount / "outside", os.O_RDONLY)))
        with suppress(OSError):
            os.close(file)
        os.replace(folder / "new", folder / "model")
        flush(folder)

    with small_tmpfs(tmp_path / "mount") as mount:
        (mount / "outside").write_bytes(b"not ours")
        assert verdict(under_errors(save, mount)) is expected
        assert (mount / "outside").read_bytes() == b"not ours"


@pytest.mark.parametrize(("syncs", "left"), [(True, b"data"), (False, bytes(4))])
def test_sync_flushes_every_file(tmp_path, syncs, left):
    """The call itself is never let through, since it would flush every disk of this machine."""

    def run(folder, output):
        # If the interceptor missed the call, this filter would fail it, for want of a tracer.
        numbers = [n for n, call in table.all_except(()).items() if call.name == "sync"]
        seccomp.install(seccomp.Stop.FOR_TRACER, dict.fromkeys(numbers))
        file = os.open(folder / "f", CREATE)
        os.write(file, b"data")
        if syncs:
            os.sync()
        os.close(file)

    (folder := tmp_path / "watched").mkdir()
    copies = FlushedCopies(folder, tmp_path / "copies")
    with intercepted(run, folder, 30) as writer:
        for call in writer.calls():
            if call.action == "close":
                copies.discard(call)
            else:
                copies.before(call)
            writer.fail(call, errno.ENOSYS if call.notification.name == "sync" else 0)
    assert (writer.failure, (folder / "f").read_bytes()) == (None, left)


@pytest.mark.parametrize(("closes", "expected"), [(True, Verdict.INTACT), (False, Verdict.STUCK)])
def test_a_failed_close_still_releases_the_lock(tmp_path, closes, expected):
    def save(folder, data):
        lock = os.open(folder / "lock", CREATE)
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            os.close(lock)
        except OSError:
            if not closes:
                fcntl.flock(os.open(folder / "lock", os.O_RDONLY), fcntl.LOCK_EX)
        fcntl.flock(os.open(folder / "lock", os.O_RDONLY), fcntl.LOCK_EX)
        publish(folder, data)

    assert verdict(under_errors(save, tmp_path, timeout_s=0.5)) is expected


def test_a_descriptor_whose_close_failed_is_bad(tmp_path):
    def run(folder, output):
        file = os.open(folder / "f", CREATE)
        for use in (os.close, os.close, os.fsync, lambda file: os.write(file, b"late")):
            with pytest.raises(OSError, match="Errno") as raised:
                use(file)
            os.write(output, b"%d " % raised.value.errno)

    with intercepted(run, tmp_path, 30) as writer:
        for call in writer.calls():
            writer.fail(call, errno.EIO if call.action == "close" else 0)
    assert [int(word) for word in writer.output.split()] == [errno.EIO, *[errno.EBADF] * 3]


@pytest.mark.parametrize(
    ("hides", "expected"), [(KeyError, Verdict.INTACT), (OSError, Verdict.ROLLED_BACK)]
)
def test_a_deleted_file_that_a_mount_calls_stale_does_not_end_the_search(
    open_path, hides, expected
):
    def save(folder, data):
        with (folder / "spool").open("wb", buffering=0) as spool:
            (folder / "spool").unlink()
            with suppress(OSError):
                spool.write(b"scratch")
                os.fsync(spool.fileno())
        with suppress(hides):
            publish(folder, data)

    with limited_filesystem(open_path, refuse=(), lifetime_s=60) as mount:
        found = under_errors(save, mount)
    assert verdict(found) is expected
    assert all(outcome.verdict.tested for outcome in outcomes(found))


@pytest.mark.parametrize(("tries", "expected"), [(3, Verdict.INTACT), (10**9, Verdict.STUCK)])
def test_a_saver_that_retries_for_ever_on_a_full_disk_is_stuck(tmp_path, tries, expected):
    def save(folder, data):
        for _ in range(tries - 1):
            with suppress(OSError):
                return publish(folder, data)
            time.sleep(0.01)
        return publish(folder, data)

    assert verdict(under_errors(save, tmp_path, timeout_s=1)) is expected


def test_a_saver_that_waits_for_ever_for_lost_data_is_stuck(tmp_path):
    def save(folder, data):
        with (folder / "new").open("wb") as file:
            file.write(data)
            file.flush()
            while True:
                with suppress(OSError):
                    os.fsync(file.fileno())
                if (folder / "new").read_bytes() == data:
                    break
                time.sleep(0.01)
        publish(folder, data)

    assert verdict(under_errors(save, tmp_path, timeout_s=0.5)) is Verdict.STUCK
