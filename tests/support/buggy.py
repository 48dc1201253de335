"""Small strategies, each with one fault that people have met in real checkpoint code."""

import contextlib
import ctypes
import io
import os
import shutil
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save


def flush_directory(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_flushed(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def write_safely(state, path):
    write_flushed(state, path.with_suffix(".tmp"))
    os.replace(path.with_suffix(".tmp"), path)
    flush_directory(path.parent)


class Sound:
    def __init__(self, directory):
        self.directory = directory
        self.path = directory / "model.pt"

    def save(self, state, step):
        write_safely(state, self.path)

    def load(self):
        return torch.load(self.path)


class DeletesFirst(Sound):
    def save(self, state, step):
        self.path.unlink(missing_ok=True)
        super().save(state, step)


class SortsAsText(Sound):
    def save(self, state, step):
        write_safely(state, self.directory / f"step-{step}.pt")

    def load(self):
        return torch.load(max(self.directory.glob("*.pt")))


class NoSnapshot(Sound):
    def save(self, state, step):
        return ThreadPoolExecutor(1).submit(super().save, state, step)


class HidesErrors(Sound):
    def save(self, state, step):
        with contextlib.suppress(OSError, RuntimeError):
            super().save(state, step)


class HidesDirectoryFlushErrors(Sound):
    def save(self, state, step):
        write_flushed(state, self.directory / "staged")
        os.replace(self.directory / "staged", self.path)
        with contextlib.suppress(OSError):
            flush_directory(self.directory)


class RetriesFsync(Sound):
    def save(self, state, step):
        with open(self.directory / "staged", "wb") as file:
            torch.save(state, file)
            file.flush()
            try:
                os.fsync(file.fileno())
            except OSError:
                os.fsync(file.fileno())
        os.replace(self.directory / "staged", self.path)
        flush_directory(self.directory)


class StagesElsewhere(Sound):
    def save(self, state, step):
        with tempfile.NamedTemporaryFile(dir=os.environ["OTHER_FILESYSTEM"], delete=False) as file:
            torch.save(state, file)
        shutil.move(file.name, self.path)


class ResumesFromNewestFolder(Sound):
    def save(self, state, step):
        folder = self.directory / f"{step:06d}"
        folder.mkdir(exist_ok=True)
        write_safely(state, folder / "model.pt")

    def load(self):
        return torch.load(max(self.directory.iterdir()) / "model.pt")


class TripsOverLeftovers(Sound):
    def save(self, state, step):
        (self.directory / "staging").mkdir()
        super().save(state, step)
        (self.directory / "staging").rmdir()


class SizesFirst(Sound):
    def save(self, state, step):
        data = save(state)
        with open(self.directory / "staged", "wb") as file:
            file.truncate(len(data))
            file.write(data[:4096])
            file.flush()
            os.fsync(file.fileno())
            file.write(data[4096:])
        os.replace(self.directory / "staged", self.path)
        flush_directory(self.directory)

    def load(self):
        return load_file(self.path)


class HangsInLoad(Sound):
    def load(self):
        time.sleep(600)


class CrashesInLoad(Sound):
    def load(self):
        ctypes.string_at(0)


class RaisesAtStepFive(Sound):
    def save(self, state, step):
        if step == 5:
            raise RuntimeError("no step five")
        super().save(state, step)


class SavesNothing(Sound):
    def save(self, state, step):
        type(self).remembered = state

    def load(self):
        return getattr(type(self), "remembered", None)


class KeepsFiveThenDeletesAll(SortsAsText):
    """Its fault shows only in a save that rotates, and it first rotates at step 5."""

    def save(self, state, step):
        old = sorted(self.directory.glob("*.pt"))
        for path in old if len(old) >= 5 else ():
            path.rename(path.with_suffix(".old"))
        write_safely(state, self.directory / f"{step:06d}.pt")
        for path in old[1:] if len(old) >= 5 else ():
            path.with_suffix(".old").rename(path)
        for path in self.directory.glob("*.old"):
            path.unlink()


class WrongAtFullSize(Sound):
    def load(self):
        state = super().load()
        if sum(tensor.nbytes for tensor in state.values()) > 5 << 20:
            next(iter(state.values())).zero_()
        return state


class CommitsAfterAll(Sound):
    """For several ranks: a file each, and a pointer that rank 0 moves."""

    def save(self, state, step):
        write_safely(state, self.directory / f"{step}-{dist.get_rank()}.pt")
        self.wait_for_the_others()
        if dist.get_rank() == 0:
            write_safely(step, self.directory / "latest.pt")

    def wait_for_the_others(self):
        dist.barrier()

    def load(self):
        step = torch.load(self.directory / "latest.pt")
        return torch.load(self.directory / f"{step}-{dist.get_rank()}.pt")


class CommitsEarly(CommitsAfterAll):
    def wait_for_the_others(self):
        pass


class CommitsWithAShortWrite(CommitsAfterAll):
    """Rank 0 ignores how many bytes of the pointer were written."""

    def save(self, state, step):
        write_safely(state, self.directory / f"{step}-{dist.get_rank()}.pt")
        self.wait_for_the_others()
        if dist.get_rank() == 0:
            torch.save(step, data := io.BytesIO())
            with open(self.directory / "latest.tmp", "wb", buffering=0) as file:
                file.write(data.getvalue())
                os.fsync(file.fileno())
            os.replace(file.name, self.directory / "latest.pt")
            flush_directory(self.directory)


class NeverCommits(Sound):
    """For several ranks: each replaces its own file, safely, and alone."""

    def __init__(self, directory):
        self.path = directory / f"{dist.get_rank()}.pt"


class PrunesInBatches(Sound):
    def save(self, state, step):
        if len(old := list(self.directory.glob("*.pt"))) >= 6:
            for path in old:
                path.unlink()
        write_safely(state, self.directory / f"{step:05}.pt")

    def load(self):
        return torch.load(max(self.directory.glob("*.pt")))


class NeverFlushesItsFolder(Sound):
    def __init__(self, directory):
        self.path = directory / "folder" / "model.pt"

    def save(self, state, step):
        self.path.parent.mkdir(exist_ok=True)
        super().save(state, step)


class IgnoresShortWrites(Sound):
    def save(self, state, step):
        torch.save(state, data := io.BytesIO())
        with open(self.path.with_suffix(".tmp"), "wb", buffering=0) as file:
            file.write(data.getvalue())
            os.fsync(file.fileno())
        os.replace(file.name, self.path)
        flush_directory(self.directory)


class MakesRoomAndRetries(Sound):
    def save(self, state, step):
        try:
            super().save(state, step)
        except (OSError, RuntimeError):
            self.path.unlink()
            super().save(state, step)


class CommitsEarlyButSlowly(CommitsEarly):
    def wait_for_the_others(self):
        time.sleep(0.05)


class NeverFlushesItsDirectory(Sound):
    """On ext4 the fsync of a new file also keeps its name, so only the model finds this bug."""

    def save(self, state, step):
        write_flushed(state, self.directory / f"{step:05}.pt")
        write_flushed({}, self.directory / f"{step:05}.done")

    def load(self):
        done = sorted(self.directory.glob("*.done"))
        return torch.load(done[-1].with_suffix(".pt")) if done else None


class KeepsFive(Sound):
    """It is correct, and logs each deletion to the file that ``DELETIONS`` names."""

    def save(self, state, step):
        write_safely(state, self.directory / f"{step:05}.pt")
        for path in sorted(self.directory.glob("*.pt"))[:-5]:
            with open(os.environ["DELETIONS"], "a") as log:
                print(path.stat().st_size, file=log)
            path.unlink()

    def load(self):
        return torch.load(max(self.directory.glob("*.pt")))


class PointsAtUnflushedNames(Sound):
    """Its pointer can survive a power cut that the names of its many shards do not."""

    SHARDS = 16

    def save(self, state, step):
        names = sorted(state)
        for shard in range(self.SHARDS):
            part = {name: state[name] for name in names[shard :: self.SHARDS]}
            write_flushed(part, self.directory / f"{step}-{shard}.pt")
        self.move_pointer(step)

    def move_pointer(self, step):
        write_safely(step, self.directory / "latest")

    def load(self):
        step = torch.load(self.directory / "latest")
        parts = (torch.load(self.directory / f"{step}-{shard}.pt") for shard in range(self.SHARDS))
        return {name: tensor for part in parts for name, tensor in part.items()}


class PointsAtAnUnflushedName(PointsAtUnflushedNames):
    SHARDS = 1


class Overwrites(Sound):
    def save(self, state, step):
        write_flushed(state, self.path)


class WritesWhenAwaited(Sound):
    """Like ``NoSnapshot``, but training always wins the race with its background save."""

    def save(self, state, step):
        return SimpleNamespace(result=partial(super().save, state, step))


class DeletesTheOldStepFirst(Sound):
    def save(self, state, step):
        path = self.directory / f"{step:05}.pt"
        self.delete_all_but(path)
        write_safely(state, path)

    def delete_all_but(self, path):
        for old in set(self.directory.glob("*.pt")) - {path}:
            old.unlink()

    def load(self):
        return torch.load(max(self.directory.glob("*.pt")))


class FsyncsItsBuffer(Sound):
    """It fsyncs a small file whose contents are still in Python's buffer, as torch's dcp does."""

    def save(self, state, step):
        write_safely(state, self.directory / f"{step:05}.pt")
        with open(self.directory / "latest.tmp", "w") as file:
            file.write(f"{step:05}.pt")
            self.flush(file)
        os.replace(file.name, self.directory / "latest")
        flush_directory(self.directory)

    def flush(self, file):
        os.fsync(file.fileno())

    def load(self):
        return torch.load(self.directory / (self.directory / "latest").read_text())


class NeverFlushesItsFile(Sound):
    """It falls back to the newest file that loads, so an unflushed one is a rollback."""

    def save(self, state, step):
        torch.save(state, self.directory / f"{step:05}.pt")
        flush_directory(self.directory)

    def load(self):
        for path in sorted(self.directory.glob("*.pt"), reverse=True):
            with contextlib.suppress(Exception):
                if zipfile.ZipFile(path).testzip() is None:
                    return torch.load(path)
        return None


class NeverFlushesItsRename(Sound):
    def save(self, state, step):
        write_flushed(state, self.directory / "staged")
        os.replace(self.directory / "staged", self.path)


class ReplacesHalvesSeparately(Sound):
    def save(self, state, step):
        names = sorted(state)
        for half in (0, 1):
            write_safely({name: state[name] for name in names[half::2]}, self.half(half, step))

    def half(self, number, step):
        return self.directory / f"half-{number}.pt"

    def load(self):
        return torch.load(self.half(0, None)) | torch.load(self.half(1, None))


class LeavesOneShardUnflushed(Sound):
    """It also deletes the old step at once, which does no harm once the new one is durable."""

    SHARDS, UNFLUSHED = 3, ("01",)

    def save(self, state, step):
        torch.save(state, buffer := io.BytesIO())
        data, staged = buffer.getvalue(), self.directory / "staged"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        size_bytes = -(-len(data) // self.SHARDS)
        for shard in range(self.SHARDS):
            with open(staged / f"{shard:02}", "wb", buffering=0) as file:
                file.write(data[shard * size_bytes : (shard + 1) * size_bytes])
                if f"{shard:02}" not in self.UNFLUSHED:
                    os.fsync(file.fileno())
        flush_directory(staged)
        staged.rename(self.directory / f"step-{step:05}")
        flush_directory(self.directory)
        for old in sorted(self.directory.glob("step-*"))[:-1]:
            shutil.rmtree(old)

    def load(self):
        shards = sorted(max(self.directory.glob("step-*")).iterdir())
        return torch.load(io.BytesIO(b"".join(shard.read_bytes() for shard in shards)))
