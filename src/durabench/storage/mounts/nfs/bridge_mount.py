"""The host's half of the bridge: a FUSE mount whose requests a child passes to the client guest.

The child reads none of them. It alone holds the FUSE connection, so when it or the guest dies, every
call on the mount fails at once.
"""

import mmap
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from durabench.storage.mounts.nfs.guest import client, fuse
from durabench.system.linux import fuse_device, mounts
from durabench.system.processes.children import Channel, Child, forked

_OPTIONS = (f"rootmode={stat.S_IFDIR:o}", "user_id=0", "group_id=0", "allow_other", "subtype=nfs")
_DOORBELL = b"."


def _close_all_but(*kept: int) -> None:
    """A pipe that stayed open here would keep its reader from seeing that its writer had ended."""
    edges = [2, *sorted(kept), os.sysconf("SC_OPEN_MAX")]
    for index in range(len(edges) - 1):
        os.closerange(edges[index] + 1, edges[index + 1])


def _pass_requests(device: int, console: socket.socket, mailbox: memoryview) -> None:
    while True:
        os.readv(device, [mailbox])
        console.sendall(_DOORBELL)
        if not console.recv(1):
            return
        at = 0
        while length := fuse.LENGTH.unpack_from(mailbox, at)[0]:
            # The kernel no longer knows a request that was withdrawn.
            with suppress(FileNotFoundError):
                os.write(device, mailbox[at : at + length])
            at += length


@contextmanager
def bridged(point: Path, console: socket.socket, mailbox: Path) -> Iterator[Child]:
    """Keep the bridge mounted at ``point``, and yield the child that serves it."""

    def relay(channel: Channel) -> None:
        _close_all_but(device.fileno(), console.fileno(), channel.fileno())
        with mailbox.open("r+b") as file:
            shared = memoryview(mmap.mmap(file.fileno(), client.MAILBOX_BYTES))
        _pass_requests(device.fileno(), console, shared)

    with ExitStack() as cleanup:
        with open(fuse_device.DEVICE, "r+b", buffering=0) as device:
            options = (f"fd={device.fileno()}", *_OPTIONS)
            cleanup.enter_context(mounts.mounted("fuse", "durabench", options, point))
            child = cleanup.enter_context(forked(relay))
        yield child
