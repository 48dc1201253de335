"""Gives each step a file of its own, names the newest in ``latest``, and then deletes the others."""

import disk


class Saver:
    def __init__(self, directory):
        self.directory = directory

    def save(self, state, step):
        directory = self.directory
        final, staged = directory / f"step-{step}", directory / "staged"
        latest, staged_latest = directory / "latest", directory / "staged-latest"
        others = [n for n in disk.names(directory) if n.startswith("step-") and n != final.name]
        disk.write(staged, disk.pack(state))
        disk.flush(staged)
        disk.rename(staged, final)
        disk.flush(directory)
        disk.write(staged_latest, final.name.encode())
        disk.flush(staged_latest)
        disk.rename(staged_latest, latest)
        disk.flush(directory)
        for name in others:
            disk.delete(directory / name)

    def load(self):
        if "latest" not in disk.names(self.directory):
            return None
        name = disk.read(self.directory / "latest").decode()
        return disk.unpack(disk.read(self.directory / name))
