"""Replaces one file by renaming a flushed copy over it."""

import disk


class Saver:
    def __init__(self, directory):
        self.directory = directory

    def save(self, state, step):
        directory = self.directory
        final, staged = directory / "model.pt", directory / "staged"
        disk.write(staged, disk.pack(state))
        disk.flush(staged)
        disk.rename(staged, final)
        disk.flush(directory)

    def load(self):
        if "model.pt" not in disk.names(self.directory):
            return None
        return disk.unpack(disk.read(self.directory / "model.pt"))
