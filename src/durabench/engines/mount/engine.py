"""The mount engine."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from durabench.engines.costs import Cost, Pace
from durabench.engines.engine import Examine, Rebuilt, Recording, T
from durabench.engines.live.engine import LiveEngine
from durabench.engines.mount.link_losses import every_link_loss
from durabench.engines.mount.losses import every_client_loss, every_power_cut
from durabench.engines.mount.runs import SiteRuns
from durabench.records.errors import UntestableError
from durabench.records.schema import Outcome
from durabench.records.verdicts import EngineName, Fault
from durabench.storage.mounts.service import OUTAGE_S
from durabench.storage.mounts.site import NetworkMount
from durabench.storage.storage import Storage
from durabench.subjects.subject import Subject

_PLANNERS = {
    Fault.CLIENT_LOSS: every_client_loss,
    Fault.POWER_CUT: every_power_cut,
    Fault.LINK_LOSS: every_link_loss,
}
#: For the estimate: the time to start a server, and a client.
_SERVER_S, _CLIENT_S = 0.8, 0.3
#: A state's directory is removed before the next is made, but a damaged one may have to stay.
_DIRECTORIES = 2
_LIVE = LiveEngine()


class MountEngine:
    """Runs the real writer once for each crash state, and takes its client, server or link away."""

    name = EngineName.MOUNT
    faults: tuple[Fault, ...] = tuple(_PLANNERS)
    summary = "the loss of a mount's client or link, and power cuts of its server"

    def obstacle(self, storage: Storage, size_bytes: int) -> UntestableError | None:
        if not isinstance(storage, NetworkMount):
            return UntestableError(
                f"durabench has no way to take the client of {storage.target.filesystem} away.",
                "Add --other-client with a second mount of the same storage, or let it restart the "
                "client with --mount and --unmount. --fs sshfs, s3fs, rclone or nfs tests a mount of "
                "its own.",
            )
        return storage.unavailable or _LIVE.obstacle(storage, size_bytes)

    def cost(self, fault: Fault, pace: Pace) -> Cost:
        states = (pace.other_calls + min(pace.writes, pace.other_calls)) * (
            2 if fault is Fault.POWER_CUT else 1
        )
        waiting_s = {Fault.POWER_CUT: _SERVER_S, Fault.LINK_LOSS: OUTAGE_S}.get(fault, 0)
        state_s = pace.writing_s + pace.judging_s + _CLIENT_S + waiting_s
        return Cost(_SERVER_S + pace.writing_s, states, pace.other_calls, state_s)

    def record(
        self, subject: Subject, fault: Fault, storage: Storage, seed: int, examine: Examine[T]
    ) -> Generator[T, None, None]:
        assert isinstance(storage, NetworkMount)

        def one_recording(runs: SiteRuns) -> Iterator[Recording]:
            yield _PLANNERS[fault](runs, seed)

        with storage.site(_DIRECTORIES * subject.room_bytes) as site:
            yield from examine(one_recording(SiteRuns(subject, site, storage.keeps_unflushed)))

    def rebuild(
        self, outcome: Outcome, recordings: Path, scratch: Path
    ) -> AbstractContextManager[Rebuilt]:
        return _LIVE.rebuild(outcome, recordings, scratch)
