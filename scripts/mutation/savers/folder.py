"""Writes two shards in a folder, publishes it under the next free number, and deletes the others."""

import disk


class Saver:
    def __init__(self, directory):
        self.directory = directory

    def numbers(self):
        return sorted(int(name) for name in disk.names(self.directory) if name.isdigit())

    def save(self, state, step):
        directory, older, data = self.directory, self.numbers(), disk.pack(state)
        final, staged = directory / str(max(older, default=0) + 1), directory / "staged"
        first, second = staged / "first", staged / "second"
        disk.delete(staged)
        disk.mkdir(staged)
        disk.write(first, data[: len(data) // 2])
        disk.flush(first)
        disk.write(second, data[len(data) // 2 :])
        disk.flush(second)
        disk.flush(staged)
        disk.rename(staged, final)
        disk.flush(directory)
        for number in older:
            disk.delete(directory / str(number))

    def load(self):
        if not (numbers := self.numbers()):
            return None
        newest = self.directory / str(numbers[-1])
        return disk.unpack(disk.read(newest / "first") + disk.read(newest / "second"))
