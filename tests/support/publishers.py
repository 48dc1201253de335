"""Strategies that save a folder of two files, for crashing ``publish`` and its move record."""

import os

import torch

import durabench
from durabench.checkpoint.io import staging
from durabench.checkpoint.publishing import Publication


class InPlace:
    """The control. Each save also changes the name of the second file."""

    def __init__(self, directory):
        self.folder = directory / "runs" / "checkpoint"
        self.folder.parent.mkdir(exist_ok=True)

    def write(self, folder, state, step):
        (folder / "inner").mkdir(parents=True, exist_ok=True)
        items = list(state.items())
        for name, part in (("first.pt", items[:1]), (f"inner/{step % 2}.pt", items[1:])):
            with (folder / name).open("wb") as file:
                torch.save(dict(part), file)

    def save(self, state, step):
        self.write(self.folder, state, step)
        (self.folder / f"inner/{1 - step % 2}.pt").unlink(missing_ok=True)

    def load(self):
        if self.folder.name not in os.listdir(self.folder.parent):
            return None
        (second,) = (self.folder / "inner").iterdir()
        return torch.load(self.folder / "first.pt") | torch.load(second)


class Published(InPlace):
    def save(self, state, step):
        with durabench.publish(self.folder) as staged:
            self.write(staged, state, step)


class MovedWithoutRecovery(InPlace):
    """A file that is not the checkpoint's stays in the folder, so no exchange can replace it."""

    def save(self, state, step):
        publication = Publication(self.folder)
        try:
            self.write(publication.staged, state, step)
            if not self.folder.exists():
                (publication.staged / "notes.txt").write_text("Mine.")
            publication.commit(keeps=lambda name: name == "notes.txt")
        finally:
            publication.close()


class Moved(MovedWithoutRecovery):
    def load(self):
        staging.recover(self.folder.parent)
        return super().load()
