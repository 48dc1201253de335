"""Savers that start, recover or leave files behind in many ways. Each docstring says if it has a bug."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import sqlite3
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.buggy import flush_directory


def sealed(state):
    torch.save(state, buffer := io.BytesIO())
    return hashlib.sha256(buffer.getvalue()).digest() + buffer.getvalue()


def opened(data):
    """Return the state, or ``None`` if the bytes are damaged."""
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        return None
    return torch.load(io.BytesIO(data[32:]))


def read(path):
    return opened(path.read_bytes()) if path.exists() else None


def write(path, data):
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def rename(source, target):
    os.replace(source, target)
    flush_directory(target.parent)


def publish(path, data):
    write(staged := path.with_suffix(".tmp"), data)
    rename(staged, path)


class Replaces:
    """Correct: it flushes a temporary file, renames it, and flushes the directory."""

    def __init__(self, directory):
        self.directory = directory
        self.path, self.staged = directory / "model.pt", directory / "model.tmp"

    def save(self, state, step):
        publish(self.path, sealed(state))

    def load(self):
        return read(self.path)

    def steps(self):
        return sorted(self.directory.glob("step-*.pt"))

    def newest_whole(self):
        return next(filter(None, map(read, reversed(self.steps()))), None)


class RaisesWhenEmpty(Replaces):
    """Correct, though it raises where there is no checkpoint."""

    def load(self):
        return opened(self.path.read_bytes())


class WritesSettingsInPlace(Replaces):
    """Its first save writes the settings in place, and no job can start once they are torn."""

    def __init__(self, directory):
        super().__init__(directory)
        self.settings = directory / "settings.json"
        if self.settings.exists():
            self.check(self.settings.read_text())

    def check(self, text):
        json.loads(text)

    def save(self, state, step):
        if not self.settings.exists():
            write(self.settings, b'{"version": 1}')
        super().save(state, step)


class DropsTornSettings(WritesSettingsInPlace):
    """Correct: it fails one start, but removes the cause."""

    def check(self, text):
        if not text.endswith("}") or "\0" in text:
            self.settings.unlink()
            raise ValueError("The settings were torn. Start again.")


class ConstructorWritesSettings(WritesSettingsInPlace):
    """The same bug, in its constructor."""

    def __init__(self, directory):
        super().__init__(directory)
        if not self.settings.exists():
            write(self.settings, b'{"version": 1}')


class HalfMakesItsFolders(Replaces):
    """It takes its first folder as proof of the second, so a crash between them stops every save."""

    def save(self, state, step):
        if not (self.directory / "logs").exists():
            (self.directory / "logs").mkdir()
            (self.directory / "staging").mkdir()
            flush_directory(self.directory)
        write(self.directory / "staging/model.pt", sealed(state))
        rename(self.directory / "staging/model.pt", self.path)


class RollsForward(Replaces):
    """Correct: its constructor finishes a whole save by a rename, and removes a torn one."""

    def __init__(self, directory):
        super().__init__(directory)
        if read(self.staged):
            self.finish()
        self.staged.unlink(missing_ok=True)

    def finish(self):
        rename(self.staged, self.path)


class RollsForwardByCopy(RollsForward):
    """It copies the whole save over the good file, and its loader looks nowhere else."""

    def finish(self):
        data = self.staged.read_bytes()
        self.staged.unlink()
        write(self.path, data)


class MigratesAtEveryStart(Replaces):
    """Its load writes the checkpoint back in place."""

    def load(self):
        if state := super().load():
            write(self.path, sealed(state))
        return state


class Points(Replaces):
    """Correct: ``latest`` holds the absolute path of the newest step, and load removes the others."""

    def save(self, state, step):
        publish(path := self.directory / f"step-{step:04}.pt", sealed(state))
        publish(self.directory / "latest", self.encoded(path))
        self.tidy(path)

    def load(self):
        if not (self.directory / "latest").exists():
            return None
        self.tidy(path := self.decoded((self.directory / "latest").read_bytes()))
        return opened(path.read_bytes())

    def encoded(self, path):
        return os.fsencode(path)

    def decoded(self, data):
        return self.directory / os.fsdecode(data)

    def tidy(self, kept):
        for path in set(self.steps()) - {kept}:
            path.unlink()


class CompressesItsPointer(Points):
    """Correct. No search of its files finds the absolute path."""

    def encoded(self, path):
        return zlib.compress(super().encoded(path) * 2)

    def decoded(self, data):
        text = zlib.decompress(data)
        return super().decoded(text[: len(text) // 2])


class MendsItsPointerInPlace(Points):
    """Where a newer step lies beside the one in ``latest``, its load rewrites ``latest`` in place."""

    def load(self):
        latest = self.directory / "latest"
        if latest.exists() and read(self.decoded(latest.read_bytes())) and len(self.steps()) > 1:
            write(latest, self.encoded(self.steps()[-1]))
        return super().load()


class Links(Points):
    """Correct: ``latest`` is an absolute symbolic link."""

    def save(self, state, step):
        publish(path := self.directory / f"step-{step:04}.pt", sealed(state))
        self.staged.unlink(missing_ok=True)
        self.staged.symlink_to(path)
        rename(self.staged, self.directory / "latest")
        self.tidy(path)

    def load(self):
        return read(self.directory / "latest")


class RestoresByCopy(Replaces):
    """It restores a missing file from its backup by a copy in place, and then trusts the copy."""

    def save(self, state, step):
        write(self.staged, sealed(state))
        if self.path.exists():
            rename(self.path, self.directory / "model.bak")
        rename(self.staged, self.path)

    def load(self):
        if not self.path.exists() and (self.directory / "model.bak").exists():
            write(self.path, (self.directory / "model.bak").read_bytes())
        return super().load()


class BacksUpATornFile(Replaces):
    """After a crash it makes the same calls as ever, but they replace its backup with a torn file."""

    def save(self, state, step):
        if self.path.exists():
            rename(self.path, self.directory / "model.bak")
        write(self.path, sealed(state))
        flush_directory(self.directory)

    def load(self):
        return super().load() or read(self.directory / "model.bak")


class CountsATornFile(Replaces):
    """It makes room by deleting all but the newest file, which after a crash is the torn one."""

    def save(self, state, step):
        for old in self.steps()[:-1]:
            old.unlink()
        self.store(self.directory / f"step-{step:04}.pt", sealed(state))
        flush_directory(self.directory)

    def store(self, path, data):
        write(path, data)

    def load(self):
        return self.newest_whole()


class CountsAFileTornByAPowerCut(CountsATornFile):
    """The same bug, but it flushes after its rename, so only a power cut tears the newest file."""

    def store(self, path, data):
        self.staged.write_bytes(data)
        os.replace(self.staged, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())


class ReusesALinkedName(Replaces):
    """A crash leaves its temporary name as a link to the checkpoint, which the next save empties."""

    def save(self, state, step):
        write(self.staged, sealed(state))
        os.link(self.staged, link := self.directory / f"{step}.{os.getpid()}.link")
        rename(link, self.path)
        self.staged.unlink()


class Database(Replaces):
    """Correct: sqlite rolls its journal back when it loads."""

    synchronous = "extra"

    @contextlib.contextmanager
    def transaction(self):
        with contextlib.closing(sqlite3.connect(self.directory / "model.db")) as database, database:
            database.execute(f"pragma synchronous={self.synchronous}")
            database.execute("create table if not exists saved (id primary key, data)")
            yield database

    def save(self, state, step):
        with self.transaction() as database:
            database.execute("replace into saved values (0, ?)", [sealed(state)])

    def load(self):
        with self.transaction() as database:
            rows = database.execute("select data from saved").fetchall()
        return opened(rows[0][0]) if rows else None


class DatabaseWithoutLastFlush(Database):
    """It hides a failed flush of the directory before a commit, and makes none after it."""

    synchronous = "full"


class ThreadedShards(Replaces):
    """Correct: threads write shards into a folder with a random name, and old folders are removed."""

    def save(self, state, step):
        for old in self.directory.glob("tmp*"):
            shutil.rmtree(old)
        data, folder = sealed(state), self.directory / tempfile.mkdtemp(dir=self.directory)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda n: write(folder / str(n), data[n::3]), range(3)))
        flush_directory(folder)
        rename(folder, self.directory / f"step-{step:04}.{folder.name}.pt")
        for old in self.steps()[:-1]:
            shutil.rmtree(old)

    def load(self):
        if not self.steps():
            return None
        shards = [(self.steps()[-1] / str(n)).read_bytes() for n in range(3)]
        data = bytearray(sum(map(len, shards)))
        for n, shard in enumerate(shards):
            data[n::3] = shard
        return opened(bytes(data))


class LeavesRandomNames(Replaces):
    """Safe, but each crash leaves a temporary file for good."""

    def save(self, state, step):
        write(staged := self.directory / self.staged_name(step), sealed(state))
        rename(staged, self.path)

    def staged_name(self, step):
        return f"{os.urandom(6).hex()}.tmp"


class LeavesStepNames(LeavesRandomNames):
    """The step is in the name, so the restarted job uses the leftover again."""

    def staged_name(self, step):
        return f"{step}.tmp"


class KeepsThreeLeftovers(LeavesRandomNames):
    """Correct: its leftovers are bounded."""

    def save(self, state, step):
        for old in sorted(self.directory.glob("*.tmp"), key=os.path.getmtime)[:-3]:
            old.unlink()
        super().save(state, step)


class KeepsEveryStep(Replaces):
    """Correct: it grows with each save, and no more for a crash."""

    def save(self, state, step):
        write(self.staged, sealed(state))
        rename(self.staged, self.directory / f"step-{step:04}.pt")

    def load(self):
        return self.newest_whole()


class ForgetsAnOldStep(KeepsEveryStep):
    """Safe, but it deletes only the step before, so a crash just before that leaves the step for good."""

    def save(self, state, step):
        before = self.steps()[-1:]
        super().save(state, step)
        for old in set(before) - {self.directory / f"step-{step:04}.pt"}:
            old.unlink()
