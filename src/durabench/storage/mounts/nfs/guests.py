"""The service: a server guest, a client guest, the link between them, and the bridge to the host."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from durabench.records.errors import UntestableError
from durabench.records.sizes import MIB
from durabench.storage.filesystems import FilesystemSpec
from durabench.storage.filesystems.programs import program_failure, run_program
from durabench.storage.images import image_bytes
from durabench.storage.mounts.daemons import START_WAIT_S, private_network
from durabench.storage.mounts.nfs.bridge_mount import bridged
from durabench.storage.mounts.nfs.guest import client, server
from durabench.storage.mounts.nfs.kernels import MEMORY_BYTES, Guest, GuestSpec, Machine
from durabench.storage.mounts.service import Service, ServiceSettings
from durabench.system.linux.cache import evict_tree, flush_tree
from durabench.system.linux.mounts import mounted
from durabench.system.processes.children import Child, time_limit_s

DISK = FilesystemSpec("ext4")

#: What the service keeps in its folder. The guests' memory lies beside the mailbox.
_POINT, _IMAGE, _MAILBOX = Path("mount"), Path("backing/image"), Path("memory/mailbox")
#: A new image reads as zeros, so nothing need be written to clear it. The guest is told not to either.
_MKFS = ("mkfs.ext4", "-qF", "-b", "4096", "-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1")
#: The link holds more than TCP ever has in flight, so that it drops no frame by itself.
_LINK_BYTES, _FORCE_SEND_BUFFER = 16 * MIB, 32
#: Two guests run and two wait. The rest is for the mailbox and the logs.
_ALL_MEMORY_BYTES = 4 * MEMORY_BYTES + 16 * MIB
_FLUSH_WAIT_S = START_WAIT_S + time_limit_s(MEMORY_BYTES)


class NfsService(Service):
    """Each fault ends a guest's kernel with SIGKILL, and so loses exactly what was in its memory."""

    def __init__(self, folder: Path, servers: Machine, clients: Machine) -> None:
        self.point, self._mailbox = folder / _POINT, folder / _MAILBOX
        self._backing = (folder / _IMAGE).parent
        self._servers, self._clients = servers, clients
        clients.boot_ahead()
        self._server = servers.restart()
        self._bridge = ExitStack()
        #: The client and the child that relays calls to it, while they are alive.
        self._client: tuple[Guest, Child] | None = None

    def start_client(self) -> None:
        self.close()
        self._server.check_alive()
        guest = self._clients.restart()
        relay = self._bridge.enter_context(bridged(self.point, guest.console, self._mailbox))
        self._client = guest, relay

    def close(self) -> None:
        """Unmount the bridge."""
        self._client = None
        self._bridge.close()

    def wait_for_uploads(self) -> None:
        """On NFS, close itself waits until the server has the file."""

    def flush_server(self) -> None:
        self._server.tell(server.FLUSH, _FLUSH_WAIT_S)

    def kill_client(self) -> None:
        if self._client is None:
            return
        (guest, relay), self._client = self._client, None
        try:
            # The errors of a client that failed by itself must not be blamed on the saver.
            guest.check_alive()
            if relay.exited():
                raise UntestableError(
                    "The bridge to the NFS client ended.", "Check the free memory."
                )
        finally:
            guest.daemon.child.kill()
            relay.kill()

    def cut_power(self, after_commit: bool) -> None:
        self._server.check_alive()
        if after_commit:
            self._server.tell(server.COMMIT, _FLUSH_WAIT_S)
        self._server = self._servers.restart()

    def evict_server(self) -> bool:
        self._server.tell(server.EVICT)
        flush_tree(self._backing)
        return evict_tree(self._backing)

    def drop_link(self, outage_s: float) -> None:
        self._server.tell(f"{server.DROP_LINK} {outage_s}")


def _make_sparse(path: Path, size_bytes: int) -> None:
    with path.open("xb") as file:
        file.truncate(size_bytes)


def _make_disk(image: Path, room_bytes: int) -> None:
    _make_sparse(image, image_bytes(DISK, room_bytes))
    status, complaint = run_program([*_MKFS, str(image)], DISK.row.package)
    if status:
        raise program_failure(f"{_MKFS[0]} failed ({complaint or status}).", DISK.row.package)


@contextmanager
def start(settings: ServiceSettings) -> Iterator[Service]:
    folder, memory = settings.folder, settings.folder / _MAILBOX.parent
    for inner in (_POINT, _IMAGE.parent, _MAILBOX.parent):
        (folder / inner).mkdir()
    _make_disk(folder / _IMAGE, settings.room_bytes)
    with ExitStack() as cleanup:
        network = cleanup.enter_context(private_network())
        # A guest's memory is a file that must be executable, which a container's /dev/shm is not.
        cleanup.enter_context(mounted("tmpfs", "durabench", (f"size={_ALL_MEMORY_BYTES}",), memory))
        _make_sparse(folder / _MAILBOX, client.MAILBOX_BYTES)
        ends = socket.socketpair(type=socket.SOCK_DGRAM)
        for end in ends:
            cleanup.enter_context(end).setsockopt(
                socket.SOL_SOCKET, _FORCE_SEND_BUFFER, _LINK_BYTES
            )
        server_spec = GuestSpec(
            name="The NFS server",
            program=server,
            arguments=settings.options,
            # With "c" it takes no lock on the image, which the next guest has open too.
            device=f"ubd0c=../../{_IMAGE}",
            link=ends[0],
            memory=memory,
        )
        client_spec = GuestSpec(
            name="The NFS client",
            program=client,
            arguments=settings.options,
            device=f"iomem=mmapper,../../{_MAILBOX}",
            link=ends[1],
            memory=memory,
        )
        servers = cleanup.enter_context(closing(Machine(server_spec, network)))
        clients = cleanup.enter_context(closing(Machine(client_spec, network)))
        service = cleanup.enter_context(closing(NfsService(folder, servers, clients)))
        service.start_client()
        yield service
