"""Keeps two steps, and flushes more than it must, so that many of its mutants are harmless."""

import disk


class Saver:
    def __init__(self, directory):
        self.directory = directory

    def steps(self):
        return sorted(int(name) for name in disk.names(self.directory) if name.isdigit())

    def save(self, state, step):
        directory, expired = self.directory, [n for n in self.steps() if n < step][:-1]
        final, staged = directory / str(step), directory / "staged"
        disk.write(staged, disk.pack(state))
        disk.flush(staged)
        disk.rename(staged, final)
        disk.flush(final)
        disk.flush(directory)
        for number in expired:
            disk.delete(directory / str(number))
        disk.flush(directory)

    def load(self):
        steps = self.steps()
        return disk.unpack(disk.read(self.directory / str(steps[-1]))) if steps else None
