"""The user's own mount, whose client durabench may kill and start again, as storage."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.verdicts import Fault
from durabench.storage.mounts.probes import PROBE_ROOM_BYTES, MountProbes
from durabench.storage.mounts.site import NetworkMount, Site
from durabench.storage.mounts.user_client import UserClient
from durabench.system.linux.cache import evict_tree
from durabench.system.scratch.folders import scratch_folder


class _RestartableSite(Site):
    def __init__(self, root: Path, client: UserClient, flush_uploads: bool) -> None:
        self.root, self._client, self._flush_uploads = root, client, flush_uploads

    def settle(self) -> None:
        """There is no way to hurry such a client. If it loses flushed files, that is a finding."""

    def lose_client(self, directory: Path) -> None:
        self._client.kill()

    def resume(self, directory: Path) -> None:
        self._client.unmount()
        self._client.mount()
        directory.mkdir(parents=True, exist_ok=True)

    def wait_for_server(self, directory: Path) -> bool:
        return self._flush_uploads

    def evict(self, directory: Path) -> bool:
        """A new client shows that the files had reached the server, if they are thought to have."""
        if self._flush_uploads:
            self.lose_client(directory)
            self.resume(directory)
        return self._flush_uploads and evict_tree(directory)


@dataclass(frozen=True, eq=False)
class Restartable(NetworkMount):
    """A directory that is mounted for the whole run, by the commands of ``--mount`` and ``--unmount``."""

    client: UserClient = field(kw_only=True)

    @contextmanager
    def site(self, room_bytes: int, for_faults: bool = True) -> Iterator[Site]:
        flush_uploads = bool(self.target.mount and self.target.mount.survives_client_loss)
        # A file that this process held open would keep the unmount from succeeding.
        with scratch_folder(self.directory, hold_open=False) as root:
            yield _RestartableSite(root, self.client, flush_uploads)

    def probed(self, faults: Collection[Fault]) -> "Restartable":
        """Also check that a restart is as harsh as the loss of a node.

        With no daemon to kill, as for a client in the kernel, an unmount may send what a loss would not.
        """
        client = self.client
        with self.site(PROBE_ROOM_BYTES) as site:
            probes = MountProbes(site, self.refused)
            try:
                with client.watching_cache() as look_for:
                    kept = probes.keeps_unflushed(while_held=look_for)
            except UntestableError as error:
                raise BadInputError(client.with_complaint(error)) from None
            facts = probes.facts(self.facts, faults)
        return self.with_facts(facts, keeps_unflushed=kept and not client.daemons())
