"""Savers for the named faults. Each wrong one has one bug, and stands beside a right one."""

import hashlib
import io
import json
import os
import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from time import time_ns

import torch

from tests.support.buggy import flush_directory


def to_bytes(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def from_bytes(data):
    return torch.load(io.BytesIO(data))


def publish(path, data, staged=None):
    staged = staged or path.with_name(f"{uuid.uuid4().hex}.tmp")
    with open(staged, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(staged, path)
    flush_directory(path.parent)


class HighestSteps:
    """Right under every fault but ``stale`` and ``bit-rot``."""

    def __init__(self, directory):
        self.directory = directory

    def key(self, path):
        return int(path.stem)

    def name(self, step):
        return f"{step}.pt"

    def ordered(self):
        return sorted(self.directory.glob("*.pt"), key=self.key)

    def save(self, state, step):
        publish(self.directory / self.name(step), to_bytes(state))
        self.prune()

    def prune(self):
        for path in self.ordered()[:-2]:
            path.unlink(missing_ok=True)

    def load(self):
        return next((from_bytes(path.read_bytes()) for path in self.ordered()[::-1]), None)


class Serials(HighestSteps):
    def name(self, step):
        return f"{max(map(self.key, self.ordered()), default=0) + 1}.pt"


class RefusesLowSteps(HighestSteps):
    def save(self, state, step):
        if any(self.key(path) >= step for path in self.ordered()):
            raise ValueError("A later step is here.")
        super().save(state, step)


class ClearsHigherStepsFirst(HighestSteps):
    """Only a kill shows its bug."""

    def save(self, state, step):
        for path in self.ordered():
            if self.key(path) >= step:
                path.unlink()
        super().save(state, step)


class KeepsAnExistingStep(HighestSteps):
    """It takes the earlier run's file for its own."""

    def save(self, state, step):
        if not (path := self.directory / self.name(step)).exists():
            publish(path, to_bytes(state))
        publish(self.directory / "latest", path.name.encode())

    def load(self):
        return from_bytes((self.directory / (self.directory / "latest").read_text()).read_bytes())


class ByModificationTime(HighestSteps):
    def key(self, path):
        return path.stat().st_mtime_ns


class ByChangeTime(HighestSteps):
    def key(self, path):
        return path.stat().st_ctime_ns


class PrunesByTime(HighestSteps):
    def prune(self):
        for path in sorted(self.ordered(), key=os.path.getmtime)[:-2]:
            path.unlink()


class PrunesByChangeTime(HighestSteps):
    def prune(self):
        for path in sorted(self.ordered(), key=os.path.getctime)[:-2]:
            path.unlink()


class PrunesByTimeFirst(HighestSteps):
    """Only a kill shows its bug."""

    def save(self, state, step):
        for path in sorted(self.ordered(), key=os.path.getmtime)[:-1]:
            path.unlink()
        publish(self.directory / self.name(step), to_bytes(state))


class NamedByTime(HighestSteps):
    def name(self, step):
        return f"{time_ns()}.pt"


class NamedByDate(HighestSteps):
    def name(self, step):
        return f"{datetime.now():%Y%m%d%H%M%S%f}.pt"


class ForcesTimesToRise(ByModificationTime):
    def prune(self):
        pass

    def save(self, state, step):
        earlier = self.ordered()
        super().save(state, step)
        if earlier and self.key(path := self.directory / self.name(step)) <= self.key(earlier[-1]):
            os.utime(path, ns=(self.key(earlier[-1]) + 1,) * 2)


class Checksummed(HighestSteps):
    """Its index holds the checksum, and its error has no telling word in it."""

    def covered(self, data):
        return data

    def save(self, state, step):
        data = to_bytes(state)
        publish(self.directory / self.name(step), data)
        index = {"name": self.name(step), "sum": hashlib.sha1(self.covered(data)).hexdigest()}
        publish(self.directory / "index", json.dumps(index).encode())
        for path in self.ordered()[:-1]:
            path.unlink()

    def load(self):
        index = json.loads((self.directory / "index").read_text())
        data = (self.directory / index["name"]).read_bytes()
        if hashlib.sha1(self.covered(data)).hexdigest() != index["sum"]:
            raise TypeError("nope")
        return from_bytes(data)


class ChecksumsItsHead(Checksummed):
    def covered(self, data):
        return data[:4096]


class StartsAfresh(Checksummed):
    def load(self):
        try:
            return super().load()
        except Exception:
            return None


class TripsOverNothing(StartsAfresh):
    def load(self):
        whole = [state for state in [super().load()] if state]
        return whole[-1]


class Queued(HighestSteps):
    """One thread writes the snapshots in turn."""

    workers = 1

    def __init__(self, directory):
        super().__init__(directory)
        self.pool = ThreadPoolExecutor(self.workers)

    def snapshot(self, state):
        return to_bytes(state)

    def save(self, state, step):
        return self.pool.submit(self.write, self.snapshot(state), step)

    def write(self, data, step):
        publish(self.directory / self.name(step), data)
        self.prune()


class SideBySide(Queued):
    """It is right, since each save has its own names and only lower steps are deleted."""

    workers = 3


class OlderOverwrites(SideBySide):
    def name(self, step):
        return "0.pt"


class SharedTemporaryName(SideBySide):
    def write(self, data, step):
        publish(self.directory / self.name(step), data, self.directory / "staged")
        self.prune()


class PrunesAllOthers(SideBySide):
    def write(self, data, step):
        publish(self.directory / self.name(step), data)
        for path in self.ordered():
            if self.key(path) != step:
                path.unlink(missing_ok=True)


class SharedBuffer(Queued):
    buffer = None

    def snapshot(self, state):
        self.buffer = self.buffer or {name: torch.empty_like(t) for name, t in state.items()}
        return {name: self.buffer[name].copy_(tensor) for name, tensor in state.items()}

    def write(self, tensors, step):
        with open(self.directory / "staged", "wb", buffering=0) as file:
            torch.save(tensors, file)
            os.fsync(file.fileno())
        os.replace(self.directory / "staged", self.directory / self.name(step))
        flush_directory(self.directory)
        self.prune()


class SharedBufferReadAtOnce(SharedBuffer):
    """It reads the whole buffer before it makes any call."""

    def write(self, tensors, step):
        Queued.write(self, to_bytes(tensors), step)


class BufferGuardedByWaiting(SharedBufferReadAtOnce):
    last = None

    def save(self, state, step):
        if self.last:
            self.last.result()
        self.last = super().save(state, step)
        return self.last


class RefusesWhileBusy(Queued):
    last = None

    def save(self, state, step):
        if self.last and not self.last.done():
            return self.when_busy()
        self.last = super().save(state, step)
        return self.last

    def when_busy(self):
        raise RuntimeError("The last save is still running.")


class SkipsWhileBusy(RefusesWhileBusy):
    def when_busy(self):
        return self.last


class WaitsWhileBusy(HighestSteps):
    """Each save has a thread of its own, which first sleeps."""

    thread = None

    def save(self, state, step):
        if self.thread:
            self.thread.join()
        future, data = Future(), to_bytes(state)

        def write():
            publish(self.directory / self.name(step), data)
            future.set_result(None)
            self.prune()

        self.thread = threading.Timer(0.1, write)
        self.thread.start()
        return future
