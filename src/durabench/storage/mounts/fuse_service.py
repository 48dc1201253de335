"""A service made of two programs: a server on a scratch disk, and a FUSE client that reaches it by TCP.

A kind of service says how each program is run. This module starts, kills and restarts them.
"""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import ClassVar

from durabench.records.errors import BadInputError
from durabench.records.names import quoted
from durabench.storage.filesystems import check_mountable
from durabench.storage.filesystems.spec import MOUNT_OPTION
from durabench.storage.mounts.daemons import Daemon, Network, daemon, private_network
from durabench.storage.mounts.relay import Relay, relay
from durabench.storage.mounts.server_disk import FILESYSTEM, ServerDisk
from durabench.storage.mounts.service import Service, ServiceSettings
from durabench.system.linux.fuse_device import check_fuse
from durabench.system.linux.mount_table import mount_table
from durabench.system.linux.mounts import DETACH, try_unmount
from durabench.system.processes.children import time_limit_s, uninterrupted
from durabench.system.scratch.folders import remove_tree

#: The namespace is the service's own, so no port can be taken.
SERVER_PORT, _RELAY_PORT = 9000, 9100
_HELD_POLL_S = 0.002
#: A client may wait for a minute before it begins an upload.
_LONGEST_DELAY_S = 60
ON_LOOPBACK = (
    "Its server runs on this machine, over loopback and on a disk image, so its times show what the "
    "client costs, and not what a network does."
)


class ServerProgram(ABC):
    """How a server is run. It listens on ``SERVER_PORT``."""

    environment: ClassVar[Mapping[str, str]] = {}
    #: It matches the start of a request that changes a file.
    change: ClassVar[re.Pattern[bytes]]

    @abstractmethod
    def command(self, data: Path) -> Sequence[str]:
        """Return the command that serves the files in ``data``, and make what it needs there."""

    def ready(self, network: Network) -> bool:
        return network.listens(SERVER_PORT)


class ClientProgram(ABC):
    """How a client is run. It stays in the foreground, and keeps its cache in its working directory."""

    environment: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def command(self, port: int, data: Path, point: Path, options: Sequence[str]) -> Sequence[str]:
        """Return the command that mounts the server's ``data`` at ``point``."""

    def uploaded(self, network: Network, hurry: bool) -> bool:
        """Return whether no closed file waits to be sent. With ``hurry``, have any sent at once."""
        return True


class FuseService(Service):
    """The running programs of one service."""

    def __init__(
        self,
        server: ServerProgram,
        client: ClientProgram,
        settings: ServiceSettings,
        network: Network,
        link: Relay | None,
    ) -> None:
        self.point = settings.folder / "mount"
        self._server, self._client, self._settings = server, client, settings
        self._network, self._link = network, link
        self._disk = ServerDisk(settings.folder)
        self._server_life, self._client_life = ExitStack(), ExitStack()
        self._daemon: Daemon
        self._held_from = 0

    def start(self) -> None:
        self.point.mkdir()
        self._disk.format(self._settings.room_bytes)
        self._start_server()
        self.start_client()

    def stop(self) -> None:
        with uninterrupted():
            self._client_life.close()
            try_unmount(self.point, DETACH)
            self._server_life.close()
            self._disk.close()

    def wait_for_uploads(self) -> None:
        self._upload(hurry=False)

    def flush_server(self) -> None:
        self._upload(hurry=True)
        self._disk.flush()

    def kill_client(self) -> None:
        self._client_life.close()
        if self._link:
            self._link.drop(0)

    def cut_power(self, after_commit: bool) -> None:
        self._server_life.close()
        if after_commit:
            self._disk.commit()
        self._disk.cut_power()
        self._start_server()

    def start_client(self) -> None:
        try_unmount(self.point, DETACH)
        cache = self._settings.folder / "client"
        remove_tree(cache)
        cache.mkdir()
        port = _RELAY_PORT if self._link else SERVER_PORT
        command = self._client.command(port, self._disk.data, self.point, self._settings.options)
        running = daemon(command, self._network, cache, self._client.environment)
        self._daemon = self._client_life.enter_context(running)
        self._daemon.wait_until(lambda: any(m.point == self.point for m in mount_table()))

    def drop_link(self, outage_s: float) -> None:
        assert self._link
        self._link.drop(outage_s)

    def changes_sent(self) -> int:
        return self._link.changes() if self._link else 0

    def hold_change(self, number: int) -> None:
        assert self._link
        self._held_from = number
        self._link.hold_from(number)

    def wait_until_held(self, wait_s: float) -> bool:
        deadline_s = time.monotonic() + wait_s
        while not (held := self.changes_sent() >= self._held_from):
            if time.monotonic() > deadline_s:
                break
            time.sleep(_HELD_POLL_S)
        return held

    def evict_server(self) -> bool:
        return self._disk.evict()

    def _start_server(self) -> None:
        command, folder = self._server.command(self._disk.data), self._settings.folder
        running = daemon(command, self._network, folder, self._server.environment)
        self._server_life.enter_context(running).wait_until(
            lambda: self._server.ready(self._network)
        )

    def _upload(self, hurry: bool) -> None:
        limit_s = _LONGEST_DELAY_S + time_limit_s(self._settings.room_bytes)
        self._daemon.wait_until(lambda: self._client.uploaded(self._network, hurry), limit_s)


@contextmanager
def started(
    server: ServerProgram, client: ClientProgram, settings: ServiceSettings
) -> Iterator[Service]:
    with ExitStack() as stack:
        network, link = stack.enter_context(private_network()), None
        if settings.for_faults:
            link = stack.enter_context(relay(network, _RELAY_PORT, SERVER_PORT, server.change))
        service = FuseService(server, client, settings, network, link)
        stack.callback(service.stop)
        service.start()
        yield service


def check_machine() -> None:
    check_mountable(FILESYSTEM)
    check_fuse()


def options_except(reserved: str, example: str) -> Callable[[tuple[str, ...]], tuple[str, ...]]:
    """Return a parser that passes a client's options on, but none whose name matches ``reserved``."""

    def parse(options: tuple[str, ...]) -> tuple[str, ...]:
        options = tuple(option.removeprefix("--") for option in options)
        for option in options:
            if not MOUNT_OPTION.fullmatch(option) or option.endswith("=.."):
                raise BadInputError(
                    f"{quoted(option)} is not an option. Write them like {example}."
                )
            if re.fullmatch(reserved, option.partition("=")[0].replace("_", "-")):
                raise BadInputError(
                    f"The option {quoted(option)} would change where the client connects, writes or "
                    "runs, which durabench settles itself. Leave it out, or use --mount."
                )
        return options

    return parse
