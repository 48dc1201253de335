"""The role of a *service*, which is a real file server and its client that durabench has started.

Each kind is a module here, and a row in ``table.py``. The row starts the service, and the mount engine
makes its faults through the methods below.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from durabench.records.sizes import MIB

#: A dropped link stays down for this long.
OUTAGE_S = 1.0


class Service(ABC):
    """A running server, whose disk is an image, and one client of it, which is mounted at ``point``.

    Every method is bounded in time, and raises ``UntestableError`` if the server or client fails.
    """

    point: Path

    @abstractmethod
    def wait_for_uploads(self) -> None:
        """Wait until the server has every file that was closed, if the client sends files late."""

    @abstractmethod
    def flush_server(self) -> None:
        """Send at once any file that waits to be uploaded, and make all survive a power cut."""

    @abstractmethod
    def kill_client(self) -> None:
        """End the client at once, so that it sends nothing more. Calls on ``point`` then fail."""

    @abstractmethod
    def cut_power(self, after_commit: bool) -> None:
        """End the server with all that it has not written to its disk, and start it on what is left.

        The client must be dead. With ``after_commit``, the server's filesystem first commits its
        journal, as it does when another program flushes a file: names then survive without their data.
        """

    @abstractmethod
    def start_client(self) -> None:
        """Mount a new client, with an empty cache, in place of the dead one."""

    @abstractmethod
    def drop_link(self, outage_s: float) -> None:
        """Break the client's connections, and let none through for so long. It returns at once."""

    def changes_sent(self) -> int:
        """Return how many requests that change files the client has sent.

        A service whose client sends at most one for each call need not count them.
        """
        return 0

    def hold_change(self, number: int) -> None:
        """Hold back the request that would make ``changes_sent`` this number, and all after it."""
        raise NotImplementedError

    def wait_until_held(self, wait_s: float) -> bool:
        """Return whether that request came in time. It is discarded when the client is killed."""
        return False

    def evict_server(self) -> bool:
        """Drop the files from the flushed server's memory, and return whether that succeeded."""
        return False


@dataclass(frozen=True)
class ServiceSettings:
    """What one service is started with."""

    #: An empty scratch folder, for its disk image, its cache and its mount point.
    folder: Path
    #: What followed the colon in ``--fs``, split at the commas.
    options: tuple[str, ...]
    #: The most that its files will take at once.
    room_bytes: int
    #: Faults will be made. Without them, nothing that could slow the link need stand in it.
    for_faults: bool


@dataclass(frozen=True)
class ServiceKind:
    """One row of the table: a client and its server."""

    name: str
    #: What it is, for ``doctor`` and the report, as in "s3fs on a MinIO server".
    summary: str
    #: Each program that it runs, and what to install to get it.
    programs: Mapping[str, str]
    #: Returns the options in their one spelling, or raises ``BadInputError``.
    parse_options: Callable[[tuple[str, ...]], tuple[str, ...]]
    #: Starts the server and the client. When the block ends, no process or mount of theirs is left.
    start: Callable[[ServiceSettings], AbstractContextManager[Service]]
    #: What to do if the client loses files that were flushed, and if the server does.
    client_remedy: str
    server_remedy: str
    #: Raises ``UntestableError`` if the machine lacks something other than those programs.
    check: Callable[[], None] = lambda: None
    #: What a reader must know about times that were taken on it.
    timing_caveat: str = ""
    #: About how much memory its programs take.
    memory_bytes: int = 512 * MIB
