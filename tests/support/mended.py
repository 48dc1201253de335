"""The strategies of ``buggy``, each changed only as the fix that durabench prints for it says."""

import io
import os
import shutil
import tempfile

import torch

from tests.support import buggy
from tests.support.buggy import flush_directory, write_flushed, write_safely


class CopiesFirst(buggy.WritesWhenAwaited):
    def save(self, state, step):
        return super().save({name: tensor.clone() for name, tensor in state.items()}, step)


class PadsSteps(buggy.SortsAsText):
    def save(self, state, step):
        super().save(state, f"{step:05}")


class ChecksWriteCounts(buggy.IgnoresShortWrites):
    def save(self, state, step):
        torch.save(state, data := io.BytesIO())
        with open(self.path.with_suffix(".tmp"), "wb", buffering=0) as file:
            if file.write(data.getvalue()) < len(data.getvalue()):
                raise OSError("the write fell short")
            os.fsync(file.fileno())
        os.replace(file.name, self.path)
        flush_directory(self.directory)


class RemovesLeftovers(buggy.TripsOverLeftovers):
    def save(self, state, step):
        shutil.rmtree(self.directory / "staging", ignore_errors=True)
        super().save(state, step)


class StagesBeside(buggy.StagesElsewhere):
    def save(self, state, step):
        with tempfile.NamedTemporaryFile(dir=self.directory, delete=False) as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        shutil.move(file.name, self.path)
        flush_directory(self.directory)


class EmptiesItsBuffer(buggy.FsyncsItsBuffer):
    def flush(self, file):
        file.flush()
        super().flush(file)


class FlushesEveryShard(buggy.LeavesOneShardUnflushed):
    UNFLUSHED = ()


class FlushesItsFile(buggy.NeverFlushesItsFile):
    def save(self, state, step):
        write_flushed(state, self.directory / f"{step:05}.pt")
        flush_directory(self.directory)


class FlushesItsRename(buggy.NeverFlushesItsRename):
    def save(self, state, step):
        super().save(state, step)
        flush_directory(self.directory)


class DeletesLast(buggy.DeletesTheOldStepFirst):
    def save(self, state, step):
        path = self.directory / f"{step:05}.pt"
        write_safely(state, path)
        self.delete_all_but(path)


class MovesItsPointerLast(buggy.PointsAtAnUnflushedName):
    def move_pointer(self, step):
        flush_directory(self.directory)
        super().move_pointer(step)


class PublishesHalvesTogether(buggy.ReplacesHalvesSeparately):
    def save(self, state, step):
        super().save(state, step)
        write_safely(step, self.directory / "latest")

    def half(self, number, step):
        step = torch.load(self.directory / "latest") if step is None else step
        return self.directory / f"{step}-half-{number}.pt"


class RenamesItsFolderWhenWhole(buggy.ResumesFromNewestFolder):
    def save(self, state, step):
        # The dot sorts this name before every step's, so the loader never takes it.
        staged = self.directory / ".staged"
        staged.mkdir(exist_ok=True)
        write_safely(state, staged / "model.pt")
        staged.rename(self.directory / f"{step:06d}")
        flush_directory(self.directory)


class NamesEachStep(buggy.Sound):
    def save(self, state, step):
        write_safely(state, self.directory / f"{step:05}.pt")

    load = buggy.NeverFlushesItsFile.load
