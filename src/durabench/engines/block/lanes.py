"""Gives each lane a disk of its own, which it mounts at the usual path in its own mount namespace.

A lane cannot start its own recorder. While it waits for a stalled disk it can neither notice that nor
die, so a process outside must be able to end the recorder. The search's caller is outside every
namespace and already watches the worker, so it starts a recorder for each lane that asks. It ends that
recorder when the lane hangs up, and every recorder dies with it.
"""

import socket
import tempfile
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from durabench.engines.block.disk import Disk, attached_disk
from durabench.engines.block.recorder import OwnRecorder, Recorder, recorder
from durabench.records.errors import UntestableError
from durabench.system.linux import mounts
from durabench.system.processes.children import Channel
from durabench.system.scratch.folders import remove_tree

_LOAN_WAIT_S = 60.0


class LaneDisks:
    """The side that asks for recorders. It works in any process that was forked from the lender's."""

    def __init__(self, requests: Channel) -> None:
        self._requests = requests

    @contextmanager
    def like(self, disk: Disk) -> Iterator[Disk]:
        """Move this process to a new mount namespace, and yield a disk that takes the place of ``disk``."""
        with ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            ours.settimeout(_LOAN_WAIT_S)
            self._requests.send_descriptor(theirs.fileno())
            theirs.close()
            try:
                folder = Channel(ours).receive()
                served = stack.enter_context(Recorder.borrowed(Channel(ours)))
            except EOFError:
                raise UntestableError(
                    "No recorder could be started for a lane.",
                    "Check the free memory, and run again.",
                ) from None
            mounts.keep_mounts_private()
            yield stack.enter_context(attached_disk(served, disk.filesystem, folder, disk.point))


@dataclass(frozen=True)
class _Loan:
    """A lane's recorder, and what ends it and removes its files."""

    served: OwnRecorder
    cleanup: ExitStack


class Lender:
    """Starts, watches and ends the recorders of one search's lanes."""

    def __init__(self, requests: Channel, disks: LaneDisks, disk_bytes: int, folder: Path) -> None:
        self.disks = disks
        self._requests, self._disk_bytes, self._folder = requests, disk_bytes, folder
        #: Each loan, by the descriptor that becomes readable when its lane hangs up.
        self._loans: dict[int, _Loan] = {}

    @property
    def descriptors(self) -> list[int]:
        """``attend`` has work when one of these is readable."""
        return [self._requests.fileno(), *self._loans]

    def attend(self, readable: Container[int]) -> None:
        for descriptor in [descriptor for descriptor in self._loans if descriptor in readable]:
            self._loans.pop(descriptor).cleanup.close()
        if self._requests.fileno() in readable:
            # A lane that gets no recorder sees the connection close, and leaves its states to others.
            with suppress(OSError, EOFError):
                self._lend()

    def check(self) -> None:
        """Raise ``UntestableError`` if a recorder has died or stalled."""
        for loan in self._loans.values():
            if loan.served.failed:
                raise loan.served.failure()

    def end_all(self) -> None:
        while self._loans:
            self._loans.popitem()[1].cleanup.close()

    def _lend(self) -> None:
        with ExitStack() as cleanup:
            lane = cleanup.enter_context(socket.socket(fileno=self._requests.receive_descriptor()))
            folder = Path(tempfile.mkdtemp(prefix="lane-", dir=self._folder))
            cleanup.callback(remove_tree, folder)
            served = cleanup.enter_context(recorder(self._disk_bytes, flushes=False))
            Channel(lane).send(folder)
            served.lend(Channel(lane))
            self._loans[lane.fileno()] = _Loan(served, cleanup.pop_all())


@contextmanager
def lending(disk_bytes: int, folder: Path) -> Iterator[Lender]:
    """Yield a lender of recorders, whose files go in ``folder``."""
    # Each datagram is one whole request, so all lanes can share one socket.
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    with ours, theirs:
        lender = Lender(Channel(ours), LaneDisks(Channel(theirs)), disk_bytes, folder)
        try:
            yield lender
        finally:
            lender.end_all()
