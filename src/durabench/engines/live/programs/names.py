"""What a failed flush of a directory takes from a program, whose saves cannot be told apart.

A class is held only to the names that it changed in the failed save. A program is held to all that no
flush has covered, with one exception that spares a database such as SQLite.
"""

import os
from pathlib import Path

from durabench.engines.live.flushed_copies import unless_gone
from durabench.engines.live.flushed_names import FlushedNames
from durabench.system.syscalls.calls import FileCall


class ProgramNames(FlushedNames):
    """Keeps what is needed to undo a program's unflushed changes of name."""

    def before(self, call: FileCall, save: int) -> None:
        path = call.places[-1]
        with unless_gone():
            if call.action == "open" and not os.path.lexists(path):
                self._forget_deletion(path)
        super().before(call, save)

    def _forget_deletion(self, path: Path) -> None:
        """Count a deletion as an earlier save's once its name is used for a new file, as a journal's is."""
        self._changes = [c for c in self._changes if c.lost or not (c.deletes and c.path == path)]
