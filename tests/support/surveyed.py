"""Savers whose bugs show only in what a long job does, each beside a correct saver of its kind."""

import contextlib
import faulthandler
import fcntl
import hashlib
import io
import mmap
import os
import shutil
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import torch


def flush(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def put(value, path):
    """Write a file in place, and flush it."""
    torch.save(value, buffer := io.BytesIO())
    path.write_bytes(buffer.getvalue())
    flush(path)


def replace(value, path):
    put(value, path.with_suffix(".tmp"))
    os.replace(path.with_suffix(".tmp"), path)
    flush(path.parent)


class Numbered:
    """Correct. It keeps the last few steps, each in a file."""

    kept = 2

    def __init__(self, directory):
        self.directory = directory

    def files(self):
        return sorted(self.directory.glob("*.pt"))

    def save(self, state, step):
        self.write(state, self.directory / f"{step:05}.pt")
        for path in self.files()[: -self.kept]:
            path.unlink()

    def write(self, state, path):
        replace(state, path)

    def load(self):
        return self.read(self.files()[-1]) if self.files() else None

    def read(self, path):
        return torch.load(path)


class KeepsTwenty(Numbered):
    kept = 20


class KeepsEverything(Numbered):
    kept = 10**6


class KeepsEachFileOpen(Numbered):
    def write(self, state, path):
        replace(state, path)
        os.open(path, os.O_RDONLY)


class SkipsOneStep(Numbered):
    """The step after it hides the loss."""

    def save(self, state, step):
        if step != 5:
            super().save(state, step)


class HurriesEveryThirtySecondSave(Numbered):
    saves = 0

    def write(self, state, path):
        self.saves += 1
        put(state, path.with_suffix(".tmp"))
        if self.saves % 32 == 0:
            # These are the calls of any other save, in another order.
            flush(self.directory)
        os.replace(path.with_suffix(".tmp"), path)
        if self.saves % 32:
            flush(self.directory)


class PrunesFirstInTextOrder(Numbered):
    """Every save makes the same calls, but that of step 11 begins by deleting step 10."""

    def files(self):
        return sorted(self.directory.glob("*.pt"), key=lambda path: int(path.stem))

    def save(self, state, step):
        for path in sorted(self.files())[:-1]:
            path.unlink()
        replace(state, self.directory / f"{step}.pt")


class RecyclesInTextOrder(PrunesFirstInTextOrder):
    """It reuses its oldest file, and takes step 10 for that one."""

    def save(self, state, step):
        path = self.directory / f"{step}.pt"
        if len(found := sorted(self.files())) >= 2:
            found[0].rename(path.with_suffix(".tmp"))
        replace(state, path)


class TwoSlotsInOneFile:
    """A step's number chooses its slot, so the second save of a step overwrites its only copy."""

    slot_bytes = 128 << 10

    def __init__(self, directory):
        self.path = directory / "slots"
        self.path.touch()

    def save(self, state, step):
        torch.save((step, state), buffer := io.BytesIO())
        data = buffer.getvalue().ljust(self.slot_bytes - 20, b"\0")
        with self.path.open("r+b", buffering=0) as file:
            file.seek(step % 2 * self.slot_bytes)
            file.write(bytes(20))
            file.write(data)
            file.seek(-self.slot_bytes, os.SEEK_CUR)
            file.write(hashlib.sha1(data).digest())
        flush(self.path)

    def load(self):
        with self.path.open("rb") as file:
            slots = [file.read(self.slot_bytes) for _ in range(2)]
        whole = [slot[20:] for slot in slots if hashlib.sha1(slot[20:]).digest() == slot[:20]]
        # A zip file ends with a record of 22 bytes.
        found = [torch.load(io.BytesIO(data[: data.rindex(b"PK\5\6") + 22])) for data in whole]
        return max(found, key=lambda pair: pair[0])[1] if found else None


class IgnoresErrorsAtStepFive(Numbered):
    """That save makes the usual calls, but from other lines."""

    def write(self, state, path):
        if path.stem != "00005":
            return replace(state, path)
        put(state, path.with_suffix(".tmp"))
        with contextlib.suppress(OSError):
            os.replace(path.with_suffix(".tmp"), path)
        return flush(path.parent)


class WritesLargeFilesInPlace(Numbered):
    def write(self, state, path):
        if sum(tensor.nbytes for tensor in state.values()) < 10 << 20:
            return replace(state, path)
        put(state, path)
        return flush(self.directory)


class LocksAndTidies(Numbered):
    """Correct. Its loader needs the writer's lock, writes, and goes by ctime."""

    def __init__(self, directory):
        super().__init__(directory)
        self.lock = os.open(directory, os.O_RDONLY)
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def load(self):
        for path in self.directory.glob("*.tmp"):
            path.unlink()
        return self.read(max(self.files(), key=os.path.getctime)) if self.files() else None


class ThreadsAndRandomNames:
    """Correct. Threads write a file for each tensor, and a link with an absolute path commits them."""

    def __init__(self, directory):
        self.directory, self.pool = directory, ThreadPoolExecutor(3)
        self.link = directory / "latest"

    def save(self, state, step):
        folder = self.directory / os.path.basename(tempfile.mkdtemp(dir=self.directory))
        list(self.pool.map(lambda name: put(state[name], folder / name), state))
        flush(folder)
        (staged := self.directory / str(uuid.uuid4())).symlink_to(folder)
        flush(self.directory)
        os.replace(staged, self.link)
        flush(self.directory)
        for old in set(self.directory.iterdir()) - {folder, self.link}:
            old.unlink() if old.is_symlink() else shutil.rmtree(old)

    def load(self):
        paths = self.link.iterdir() if self.link.exists() else ()
        return {path.name: torch.load(path) for path in paths} or None


class Deduplicates:
    """Correct. It stores each tensor under its hash, and deletes those that the index does not name."""

    def __init__(self, directory):
        self.directory, self.index = directory, directory / "index.pt"

    def save(self, state, step):
        names = {}
        for name, tensor in state.items():
            names[name] = hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest()
            if not (path := self.directory / f"{names[name]}.blob").exists():
                replace(tensor.clone(), path)
        flush(self.directory)
        replace(names, self.index)
        for path in self.unwanted(set(names.values())):
            path.unlink()

    def unwanted(self, hashes):
        return [path for path in self.directory.glob("*.blob") if path.stem not in hashes]

    def load(self):
        if not self.index.exists():
            return None
        names = torch.load(self.index)
        return {name: torch.load(self.directory / f"{names[name]}.blob") for name in names}


class PrunesBlobsByAge(Deduplicates):
    def unwanted(self, hashes):
        return sorted(self.directory.glob("*.blob"), key=os.path.getmtime)[:-18]


class ClearsARepeatedStep(Numbered):
    def write(self, state, path):
        path.unlink(missing_ok=True)
        replace(state, path)


class RefusesARepeatedStep(Numbered):
    """Correct."""

    def write(self, state, path):
        if path.exists():
            raise FileExistsError(path)
        replace(state, path)


class PrunesByHistory(Numbered):
    """A step that is saved twice is listed twice, so its only copy is pruned as the older one."""

    def __init__(self, directory):
        super().__init__(directory)
        self.history = self.files()

    def save(self, state, step):
        self.history.append(self.directory / f"{step:05}.pt")
        replace(state, self.history[-1])
        while len(self.history) > 1:
            self.history.pop(0).unlink()


class MapsReadOnly(Numbered):
    """Correct. Its tensors map the file, and a rename leaves that file as it is."""

    access = mmap.ACCESS_READ

    def write(self, state, path):
        self.write_raw(state, path.with_suffix(".tmp"))
        os.replace(path.with_suffix(".tmp"), path)
        flush(self.directory)

    def write_raw(self, state, path):
        torch.save({name: (t.dtype, t.shape) for name, t in state.items()}, header := io.BytesIO())
        with open(path, "wb") as file:
            file.write(header.tell().to_bytes(8, "little") + header.getvalue())
            for tensor in state.values():
                file.seek(-file.tell() % 8, os.SEEK_CUR)
                file.write(tensor.flatten().view(torch.uint8).numpy())
        flush(path)

    def read(self, path):
        with open(path, "r+b") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=self.access)
        state, end = {}, 8 + int.from_bytes(mapped[:8], "little")
        for name, (dtype, shape) in torch.load(io.BytesIO(mapped[8:end])).items():
            start = end + -end % 8
            flat = torch.frombuffer(mapped, dtype=dtype, count=shape.numel(), offset=start)
            state[name], end = flat.view(shape), start + flat.nbytes
        return state


class MapsShared(MapsReadOnly):
    """Training changes its checkpoint."""

    access = mmap.ACCESS_WRITE


class ReusesTheMappedFile(MapsReadOnly):
    """It writes into the file of the step before last, which the loaded tensors may still map."""

    access = mmap.ACCESS_COPY

    def write(self, state, path):
        faulthandler.disable()  # pytest would print the SIGBUS that is to come.
        if len(self.files()) > 1:
            self.files()[0].rename(path.with_suffix(".tmp"))
            flush(self.directory)
        super().write(state, path)
