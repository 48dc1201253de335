"""``save`` and ``load`` take file objects, and a file behind one is made durable."""

import errno
import gzip
import io
import os
import tempfile
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import durabench
from durabench import DamagedCheckpointError
from tests.checkpoint.file_kinds import READABLE, WEIGHTS, save_old
from tests.checkpoint.states import described, noise
from tests.checkpoint.watching import watched

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:`torch.jit")

LARGE = {"large": noise((9 << 20) + 1), "small": noise(9, 1)}


def as_bytes(state, save=durabench.save):
    save(state, file := io.BytesIO())
    return file.getvalue()


class Collector:
    """Has only ``write``, keeps what it is given, and returns nothing."""

    def __init__(self):
        self.parts, self.threads = [], set()

    def write(self, data):
        self.parts.append(data)
        self.threads.add(threading.get_ident())


class Trickle(io.RawIOBase):
    """Cannot seek, and moves at most a megabyte at a time."""

    def __init__(self, data=b""):
        self.inner = io.BytesIO(data)

    def write(self, data):
        return self.inner.write(data[:1_000_000])

    def readinto(self, buffer):
        return self.inner.readinto(memoryview(buffer)[:1_000_000])


class Failing(io.BytesIO):
    """Fails its nth read, with no errno, as the client of an object store may."""

    reads_left = 0

    def read(self, size=-1):
        self.reads_left -= 1
        if self.reads_left < 0:
            raise OSError("The connection was lost")
        return super().read(size)


def test_every_kind_of_object_gets_the_bytes_that_a_path_gets(tmp_path):
    durabench.save(LARGE, tmp_path / "a.pt")
    expected, collector, trickle = (tmp_path / "a.pt").read_bytes(), Collector(), Trickle()
    durabench.save(LARGE, collector)
    durabench.save(LARGE, trickle)
    assert b"".join(collector.parts) == trickle.inner.getvalue() == as_bytes(LARGE) == expected
    assert collector.threads == {threading.get_ident()}
    for mode, buffering in (("wb", -1), ("ab", 0)):
        with open(tmp_path / mode, mode, buffering) as file:
            durabench.save(LARGE, f=file)
            assert (tmp_path / mode).read_bytes() == expected
            file.write(b"It is still open, and takes any write.")


def test_every_kind_of_object_is_read(tmp_path):
    data = as_bytes(LARGE)
    (tmp_path / "a.pt").write_bytes(data)
    with open(tmp_path / "a.pt", "rb") as file, open(tmp_path / "a.pt", "rb", 0) as raw:
        for each in (file, raw, io.BytesIO(data), Trickle(data)):
            assert described(durabench.load(each)) == described(LARGE)
            assert not each.closed
        file.seek(1)
        assert file.read(3) == data[1:4]


@pytest.mark.parametrize("opened", [io.BytesIO, tempfile.TemporaryFile])
@pytest.mark.parametrize("before", [b"", b"a header"])
@pytest.mark.parametrize("save", [durabench.save, torch.save])
def test_a_checkpoint_starts_where_the_object_stands(opened, before, save):
    with opened() as file:
        file.write(before)
        save(WEIGHTS, file)
        for load in (durabench.load, torch.load):
            file.seek(len(before))
            assert described(load(file)) == described(WEIGHTS)


@pytest.mark.parametrize("opened", [io.BytesIO, tempfile.TemporaryFile])
def test_checkpoints_in_the_old_format_can_follow_each_other(opened):
    with opened() as file:
        for number in range(3):
            durabench.save(torch.tensor(number), file, _use_new_zipfile_serialization=False)
        file.seek(0)
        assert [durabench.load(file).item() for _ in range(3)] == [0, 1, 2]


@contextmanager
def piped(write):
    """Yield the end of a pipe, which ``write`` has filled with less than it holds."""
    reading, writing = os.pipe()
    with open(reading, "rb") as source:
        with open(writing, "wb") as sink:
            write(sink)
        yield source


def test_a_pipe_and_gzip_over_one():
    def compress(sink):
        with gzip.GzipFile(fileobj=sink, mode="wb") as file:
            durabench.save(np.zeros(9999), file)

    with piped(lambda sink: durabench.save(WEIGHTS, sink)) as source:
        assert described(durabench.load(source)) == described(WEIGHTS)
    with piped(compress) as source, gzip.GzipFile(fileobj=source) as file:
        assert durabench.load(file, weights_only=False).tolist() == [0] * 9999


@pytest.mark.parametrize("name", READABLE)
def test_every_format_is_read_or_refused_as_by_torch(tmp_path, name):
    def outcome(load, file):
        try:
            loaded = load(file, "cpu", weights_only=False)
        except DamagedCheckpointError:
            raise
        except Exception:
            return "refused"
        return loaded.code if isinstance(loaded, torch.jit.ScriptModule) else repr(loaded)

    READABLE[name](path := tmp_path / name)
    for opened in (lambda: path.open("rb"), lambda: io.BytesIO(path.read_bytes())):
        with opened() as ours, opened() as theirs:
            assert outcome(durabench.load, ours) == outcome(torch.load, theirs)


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
def test_damage_is_found_that_torch_does_not_see(kind):
    data = as_bytes(WEIGHTS)
    changed = data.replace(WEIGHTS["weight"].numpy().tobytes(), bytes(24))
    assert not torch.load(io.BytesIO(changed))["weight"].any()
    for damaged in (changed, data[:-30], b"", as_bytes(WEIGHTS, save_old)[:-3]):
        with pytest.raises(DamagedCheckpointError, match=f"<{kind.__name__}> is damaged"):
            durabench.load(kind(damaged))


def test_a_failed_read_is_never_called_damage():
    for reads in range(99):
        file = Failing(as_bytes(WEIGHTS))
        file.reads_left = reads
        try:
            durabench.load(file)
            break
        except OSError as error:
            assert "connection was lost" in str(error)  # noqa: PT017
    assert 3 < reads < 98


def saving_to_open_file(path, save=durabench.save):
    with open(path, "wb") as file:
        save(WEIGHTS, file)


def test_the_file_and_then_its_directory_are_flushed_and_torch_flushes_neither(tmp_path):
    def from_last_write(save):
        calls, _ = watched(tmp_path, lambda: saving_to_open_file(tmp_path / "a.pt", save))
        steps = [(call.action, *call.paths) for call in calls if call.action in ("write", "flush")]
        return steps[max(n for n, step in enumerate(steps) if step[0] == "write") + 1 :]

    assert from_last_write(durabench.save) == [("flush", "a.pt"), ("flush", ".")]
    assert from_last_write(torch.save) == []


@pytest.mark.parametrize("failing", [("write", "a.pt"), ("flush", "a.pt"), ("flush", ".")])
def test_a_failed_call_is_raised(tmp_path, failing):
    def fails():
        with open(tmp_path / "a.pt", "wb", 0) as file, pytest.raises(OSError, match=r"a\.pt"):
            durabench.save(WEIGHTS, file)

    calls, _ = watched(
        tmp_path, fails, lambda _, call: errno.EIO if (call.action, *call.paths) == failing else 0
    )
    assert failing in [(call.action, *call.paths) for call in calls]


def test_a_spooled_file_stays_in_memory():
    with tempfile.SpooledTemporaryFile(1 << 20) as file:
        durabench.save(WEIGHTS, file)
        file.seek(0)
        assert described(durabench.load(file)) == described(WEIGHTS)
        assert file.name is None


def test_a_pipe_that_would_block_is_an_error():
    reading, writing = os.pipe2(os.O_NONBLOCK)
    with open(reading, "rb", 0) as source, open(writing, "wb", 0) as sink:
        with pytest.raises(BlockingIOError, match="blocking mode"):
            durabench.save(LARGE, sink)
        with pytest.raises(BlockingIOError, match="blocking mode"):
            durabench.load(source)


def test_an_object_of_the_wrong_kind_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(TypeError, match="mode 'wb'"):
        durabench.save(WEIGHTS, io.StringIO())
    with pytest.raises(TypeError, match="mode 'rb'"):
        durabench.load(io.StringIO())
    with pytest.raises(TypeError, match="with a read method"):
        durabench.load(Collector())
    with open(tmp_path / "a.pt", "wb") as file, pytest.raises(ValueError, match="mode 'rb'"):
        durabench.load(file)
    with pytest.raises(ValueError, match="needs a path"):
        durabench.load(io.BytesIO(as_bytes(WEIGHTS)), mmap=True)
