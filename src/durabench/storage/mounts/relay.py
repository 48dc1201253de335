"""A TCP relay between a client and its server, through which the link can be dropped or held.

It also counts the requests that change files. One call on an object-store mount can take several, as
when a rename is a copy and a deletion, and a client can be lost between any two of them.
"""

import asyncio
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from durabench.records.errors import UntestableError
from durabench.storage.mounts.daemons import LOOPBACK, START_WAIT_S, Network
from durabench.system.processes.children import Channel, Child, ChildError, forked

_CHUNK_BYTES = 256 * 1024


class _Forwarder:
    """The relay's own process. Its public methods are the commands that it takes."""

    def __init__(self, server_port: int, change: re.Pattern[bytes]) -> None:
        self._server_port, self._change = server_port, change
        self._writers: set[asyncio.StreamWriter] = set()
        self._changes, self._held_from, self._down_until_s = 0, 0, 0.0

    def changes(self) -> int:
        return self._changes

    def hold_from(self, number: int) -> None:
        self._held_from = number

    def drop(self, outage_s: float) -> None:
        self._held_from, self._down_until_s = 0, time.monotonic() + outage_s
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = {writer}
        with suppress(OSError):
            answers, server = await asyncio.open_connection(LOOPBACK, self._server_port)
            ends.add(server)
            if time.monotonic() >= self._down_until_s:
                self._writers |= ends
                await asyncio.gather(self._copy(reader, server, True), self._copy(answers, writer))
        self._writers -= ends
        for end in ends:
            end.transport.abort()

    async def _copy(
        self, source: asyncio.StreamReader, to: asyncio.StreamWriter, requests: bool = False
    ) -> None:
        while (chunk := await source.read(_CHUNK_BYTES)) and not to.is_closing():
            # A client waits for the answer to each change, so one always begins a chunk.
            self._changes += requests and bool(self._change.match(chunk))
            if not (requests and 0 < self._held_from <= self._changes):
                to.write(chunk)
                await to.drain()
        to.close()

    async def _serve(self, listener: socket.socket, channel: Channel) -> None:
        def obey() -> None:
            command, *arguments = channel.receive()
            channel.send(getattr(self, command)(*arguments))

        asyncio.get_running_loop().add_reader(channel.fileno(), obey)
        server = await asyncio.start_server(self._connect, sock=listener)
        await server.serve_forever()


@dataclass(frozen=True)
class Relay:
    """The handle on a running relay."""

    _child: Child

    def changes(self) -> int:
        return int(self._ask("changes"))

    def hold_from(self, number: int) -> None:
        """Pass on nothing more once the count of changes reaches this number."""
        self._ask("hold_from", number)

    def drop(self, outage_s: float) -> None:
        """Break every connection, with whatever is held, and break new ones for so long."""
        self._ask("drop", outage_s)

    def _ask(self, *command: object) -> Any:
        try:
            self._child.channel.send(command)
            return self._child.receive(START_WAIT_S)
        except (ChildError, OSError) as error:
            raise UntestableError(
                f"The relay between the client and the server failed ({error}).",
                "Run again with DURABENCH_DEBUG=1 to see where.",
            ) from None


@contextmanager
def relay(
    network: Network, port: int, server_port: int, change: re.Pattern[bytes]
) -> Iterator[Relay]:
    """Pass what comes to ``port`` on to the server. ``change`` matches the start of a change."""

    def serve(channel: Channel) -> None:
        network.enter()
        asyncio.run(_Forwarder(server_port, change)._serve(listener, channel))

    with network.socket() as listener:
        # Nagle's algorithm would delay every small answer.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((LOOPBACK, port))
        listener.listen()
        with forked(serve) as child:
            listener.close()
            yield Relay(child)
