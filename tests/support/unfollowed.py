"""A correct saver that the model engine cannot follow."""

import os

from buggy import Sound


class MakesAPipe(Sound):
    def save(self, state, step):
        pipe = self.directory / "progress"
        pipe.unlink(missing_ok=True)
        os.mkfifo(pipe)
        pipe.unlink()
        super().save(state, step)
