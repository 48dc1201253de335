"""Savers whose mistakes show only after an error, in a scenario or under a named fault, each mended."""

import faulthandler
import hashlib
import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import torch


def flush(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(path, data):
    staged = path.with_suffix(".tmp")
    staged.write_bytes(data)
    flush(staged)
    os.replace(staged, path)
    flush(path.parent)


def as_bytes(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


class Plain:
    def __init__(self, directory):
        self.directory, self.path = directory, directory / "model.pt"

    def save(self, state, step):
        publish(self.path, as_bytes(state))

    def load(self):
        return torch.load(io.BytesIO(self.path.read_bytes())) if self.path.exists() else None


class ReplacesWhatItMaps(Plain):
    def load(self):
        return torch.load(self.path, mmap=True)


class OverwritesWhatItMaps(ReplacesWhatItMaps):
    def save(self, state, step):
        faulthandler.disable()  # pytest would print the SIGBUS that is to come.
        with self.path.open("wb") as file:
            file.write(as_bytes(state))


class StaysBusy(Plain):
    busy = False

    def save(self, state, step):
        if not self.busy:
            self.busy = True
            super().save(state, step)
            self.busy = False


class ResetsItsFlag(StaysBusy):
    def save(self, state, step):
        try:
            super().save(state, step)
        finally:
            self.busy = False


class StartsAfreshOnAnyError(Plain):
    def load(self):
        try:
            return super().load()
        except Exception:
            return None


class RewritesInLoad(Plain):
    """Restores its file from a spare copy at every start."""

    def load(self):
        if self.path.exists():
            shutil.copyfile(self.path, self.directory / "spare")
            self.restore(self.directory / "spare")
        return super().load()

    def restore(self, spare):
        shutil.copyfile(spare, self.path)


class RenamesInLoad(RewritesInLoad):
    def restore(self, spare):
        flush(spare)
        os.replace(spare, self.path)
        flush(self.directory)


class WritesItsSettingsInPlace(Plain):
    def save(self, state, step):
        settings = self.directory / "settings"
        if not settings.exists():
            self.write_settings(settings)
        assert settings.read_bytes() == b"version 1"
        super().save(state, step)

    def write_settings(self, path):
        path.write_bytes(b"version 1")


class PublishesItsSettings(WritesItsSettingsInPlace):
    def write_settings(self, path):
        publish(path, b"version 1")


class KeepsItsBase(Plain):
    """Every checkpoint needs a file that only the first save writes."""

    def save(self, state, step):
        if step == 0:
            publish(self.directory / "base", b"base")
        super().save(state, step)

    def load(self):
        state = super().load()
        return state if state and (self.directory / "base").read_bytes() else None


class PrunesItsBase(KeepsItsBase):
    def save(self, state, step):
        super().save(state, step)
        if step:
            (self.directory / "base").unlink(missing_ok=True)


class KeepsHighestSteps(Plain):
    def oldest_first(self):
        return sorted(self.directory.glob("*.pt"), key=lambda path: int(path.stem))

    def save(self, state, step):
        publish(self.directory / f"{step}.pt", as_bytes(state))
        for old in self.oldest_first()[:-2]:
            old.unlink()

    def load(self):
        return torch.load(found[-1]) if (found := self.oldest_first()) else None


class KeepsLatestTimes(KeepsHighestSteps):
    def oldest_first(self):
        return sorted(super().oldest_first(), key=os.path.getmtime)


class FollowsAPointer(Plain):
    def save(self, state, step):
        publish(self.directory / f"{step}.pt", as_bytes(state))
        publish(self.directory / "latest", b"%d.pt" % step)
        for old in set(self.directory.glob("*.pt")) - {self.directory / f"{step}.pt"}:
            old.unlink()

    def load(self):
        latest = self.directory / "latest"
        return torch.load(self.directory / latest.read_text()) if latest.exists() else None


class StartsAThreadForEachSave(Plain):
    def save(self, state, step):
        return ThreadPoolExecutor(1).submit(publish, self.path, as_bytes(state))


class WaitsForTheLastSave(StartsAThreadForEachSave):
    last = None

    def save(self, state, step):
        if self.last:
            self.last.result()
        self.last = super().save(state, step)
        return self.last


class ChecksItsFile(Plain):
    def save(self, state, step):
        data = as_bytes(state)
        publish(self.path, hashlib.sha256(data).digest() + data)

    def load(self):
        if not self.path.exists():
            return None
        whole = self.path.read_bytes()
        if hashlib.sha256(whole[32:]).digest() != whole[:32]:
            return self.on_damage()
        return torch.load(io.BytesIO(whole[32:]))

    def on_damage(self):
        raise ValueError(f"{self.path} is damaged")


class StartsAfreshOnDamage(ChecksItsFile):
    def on_damage(self):
        return None
