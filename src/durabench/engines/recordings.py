"""Decides which crash states are kept beside the result file, so that ``replay`` can rebuild them.

A recording is kept from its first failure on, so a search that passes leaves nothing behind.
"""

from pathlib import Path

from pydantic import JsonValue

from durabench.records.schema import Note
from durabench.records.sizes import GIB
from durabench.records.verdicts import Verdict
from durabench.subjects.judge import CrashState

#: A recording of over this size is kept only for a verdict that no earlier state can replay.
KEPT_ONCE_BYTES = GIB


class StateArchive:
    """The kept states of one search."""

    def __init__(self, folder: Path | None, name: str) -> None:
        """With no ``folder`` nothing is kept. ``name`` is unique among the searches that share one."""
        self._folder, self._name = folder, name
        self._replayable: set[Verdict] = set()
        self._shared_copy_bytes: int | None = None
        self._copied = False
        #: It is set once a state could not be kept, and then no more are.
        self.failure: Note | None = None

    def begin_recording(self, shared_copy_bytes: int | None) -> None:
        self._shared_copy_bytes, self._copied = shared_copy_bytes, False

    def keep(
        self, state: CrashState, verdict: Verdict, smallest: bool = False
    ) -> dict[str, JsonValue] | None:
        """Keep the state if it is worth the space, and return the locator for its outcome.

        The ``smallest`` failure with a verdict always is, since that is the one which reports show.
        """
        wanted = smallest or self._worth_keeping(verdict)
        if self.failure or not (self._folder and state.keep and wanted):
            return None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            locator = state.keep(self._folder, self._name)
        except OSError as error:
            self.failure = Note(
                message="Some crash states cannot be replayed: their recording could not be kept "
                f"({error.strerror}).",
                remedy="Put the result on a disk with more room, with --out.",
            )
            return None
        if locator is not None:
            self._copied = True
            self._replayable.add(verdict)
        return locator

    def _worth_keeping(self, verdict: Verdict) -> bool:
        size_bytes = self._shared_copy_bytes
        if size_bytes is not None and self._copied:
            return True
        if size_bytes is not None and size_bytes <= KEPT_ONCE_BYTES:
            return verdict.unsafe
        return verdict.unsafe and verdict not in self._replayable
