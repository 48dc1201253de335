"""Savers that differ in what they do about an error. Each correct one has buggy ones beside it."""

import errno
import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from tests.engines.block.subjects import flush


class Steps:
    """It keeps the two newest steps, and raises every error but those of pruning."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def save(self, state, step):
        self.publish(state, step)
        with suppress(OSError):
            for old in self.found()[:-2]:
                old.unlink()
            flush(self.directory)

    def publish(self, state, step):
        buffer = io.BytesIO()
        torch.save(state, buffer)
        with (self.directory / "new").open("wb") as file:
            file.write(buffer.getvalue())
            file.flush()
            os.fsync(file.fileno())
        os.replace(self.directory / "new", self.directory / f"step-{step:04}")
        flush(self.directory)

    def found(self):
        return sorted(self.directory.glob("step-*"))

    def read(self, path):
        return torch.load(io.BytesIO(path.read_bytes()), weights_only=True)

    def load(self):
        return self.read(self.found()[-1]) if self.found() else None


class InAWorker(Steps):
    """It saves in a thread, and finds the newest file by the time of its last change."""

    pool = None

    def save(self, state, step):
        self.pool = self.pool or ThreadPoolExecutor(1)
        copy = {name: tensor.clone() for name, tensor in state.items()}
        return self.pool.submit(super().save, copy, step)

    def found(self):
        return sorted(super().found(), key=os.path.getctime)


class SkipsOneSave(Steps):
    """After a failure it skips the next save, and the one after that covers the loss up."""

    backing_off = False

    def save(self, state, step):
        self.backing_off = not self.backing_off
        if self.backing_off:
            super().save(state, step)
            self.backing_off = False


class StaysBroken(Steps):
    busy = False

    def save(self, state, step):
        if self.busy:
            raise RuntimeError("a save is under way")
        self.busy = True
        super().save(state, step)
        self.busy = False


class NotesTheStepFirst(Steps):
    last_step = None

    def save(self, state, step):
        if step != self.last_step:
            self.last_step = step
            super().save(state, step)


class MakesRoom(Steps):
    """Over its quota, it deletes every checkpoint and tries again."""

    def publish(self, state, step):
        try:
            super().publish(state, step)
        except OSError as error:
            if error.errno != errno.EDQUOT:
                raise
            for old in self.found():
                old.unlink()
            super().publish(state, step)


class GivesUpQuietly(Steps):
    """It tries again when it has no descriptor left, and says nothing if that never works."""

    def publish(self, state, step):
        for _ in range(3):
            try:
                return super().publish(state, step)
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise
        return None


class LoadsAgain(Steps):
    def load(self):
        with suppress(OSError):
            return super().load()
        return super().load()


class FallsBackAtLast(Steps):
    def load(self):
        for _ in range(2):
            with suppress(OSError):
                return super().load()
        return self.read(self.found()[-2])


class StaleMeansAbsent(Steps):
    def load(self):
        try:
            return super().load()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return None


class Quarantines(Steps):
    def read(self, path):
        try:
            return super().read(path)
        except OSError:
            path.rename(self.directory / "damaged")
            raise
