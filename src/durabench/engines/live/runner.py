"""Runs one subject again and again, as cheaply as each fault allows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from durabench.engines.engine import PlannedState
from durabench.engines.live.attempt import Attempt, CallId, PausedCall, Strike, attempt
from durabench.engines.live.mirror import unmirrored
from durabench.records.errors import UntestableError
from durabench.records.sizes import MIB
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import Subject
from durabench.system.linux.fuse_limits import on_fuse
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.selection import FileOffset, Selection

#: Snapshots are held in memory, so they are taken only of saves up to this size.
MOST_SNAPSHOT_BYTES = 96 * MIB
#: A writer with more calls than this has only those reads and writes paused that a fault needs.
_MANY_CALLS = 300


class Runner:
    """Gives each run of a subject its folder and its starting state."""

    def __init__(self, subject: Subject, scratch: Path) -> None:
        self.subject = subject
        #: The folder of this process. A lane has one of its own.
        self.scratch = scratch
        self.takes_snapshots = subject.size_bytes <= MOST_SNAPSHOT_BYTES
        #: Snapshots then come from a mirror, which must see every write.
        self.on_fuse = on_fuse(scratch)
        #: A checkpoint may hold its own path, so each folder has a starting state of its own.
        self._starts: dict[Path, DirectoryCopy] = {}

    @contextmanager
    def lane(self, number: int) -> Iterator[None]:
        shared, self.scratch = self.scratch, self.scratch / f"lane-{number}"
        try:
            self.scratch.mkdir(exist_ok=True)
            yield
        finally:
            remove_tree(self.scratch)
            self.scratch = shared

    def run(self, strike: Strike, selection: Selection, explained: bool = False) -> Attempt:
        prepare = self._prepare if self.takes_snapshots else None
        return attempt(
            self.subject,
            self.scratch,
            strike,
            selection=selection,
            prepare=prepare,
            explained=explained,
        )

    def _prepare(self, directory: Path) -> None:
        if start := self._starts.get(directory):
            start.restore(directory)
        else:
            self.subject.prepare(directory)
            start = DirectoryCopy.of(directory)
            if not (self.on_fuse and start.may_hide_links):
                self._starts[directory] = start


@dataclass(frozen=True)
class Aim:
    """The calls that a run must pause to meet one call of the rehearsal, and that call's id there."""

    selection: Selection
    id: CallId


def aims_at(wanted: PausedCall, calls: list[PausedCall], every_write: bool = False) -> list[Aim]:
    """Return two tries at one of the rehearsal's calls, since threads may take another course in one.

    Where there are many calls, the first try pauses as few reads and writes as it can.
    """
    call = wanted.call
    reading = call.action == "read"
    wide = Aim(Selection(reads=reading and call.transfers, read_opens=reading), wanted.id)
    if every_write or len(calls) <= _MANY_CALLS:
        return [wide, wide]
    if offset := FileOffset.of(call.notification):
        ordinal = sum(
            FileOffset.of(paused.call.notification) == offset
            for paused in calls[: wanted.position + 1]
            if paused.id.kind == wanted.id.kind
        )
        narrow = Selection(writes=False, read_opens=reading, offset=offset)
        return [Aim(narrow, wanted.id._replace(ordinal=ordinal)), wide]
    return [Aim(replace(wide.selection, writes=call.action == "write"), wanted.id), wide]


def unreachable_states(rehearsal: Attempt, mirrored: bool = False) -> list[PlannedState]:
    """Return a required state that cannot be made, if the writer has calls that cannot be paused.

    It goes last among the required states, so that a failure in any of the others is still found.
    ``mirrored`` says that its states rest on a mirror, which cannot see a store to a mapped file.
    """
    queue = rehearsal.writer.bypasses.queue
    maps_unseen = mirrored and rehearsal.writer.bypasses.maps_files

    def refuse() -> AbstractContextManager[CrashState]:
        if not queue:
            raise unmirrored("writes through mmap")
        raise UntestableError(
            f"The writer submits requests through {queue}, where the live engine can neither pause "
            "nor fail them.",
            "Test it with ordinary reads and writes, if it has a setting for that.",
        )

    return [PlannedState(refuse, required=True)] if queue or maps_unseen else []
