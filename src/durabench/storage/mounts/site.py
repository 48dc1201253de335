"""The roles that all network mounts share, whoever runs their client.

A *site* is a scratch folder on a mount, with the means to find out what another client would see in it
if this one were lost.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from durabench.records.errors import UntestableError
from durabench.records.schema import MountFacts
from durabench.records.verdicts import Fault
from durabench.storage.filesystems import FilesystemSpec
from durabench.storage.filesystems.likeness import no_image_of_a_mount
from durabench.storage.mounts.service import Service
from durabench.storage.storage import Storage
from durabench.system.scratch.folders import remove_tree


class Site(ABC):
    """Each ``directory`` below lies under ``root``, and is used for one loss only."""

    root: Path
    #: The server and the link, if durabench runs them too.
    service: Service | None = None

    @abstractmethod
    def settle(self) -> None:
        """Make what has been flushed so far outlast the next fault, as far as that can be done."""

    @abstractmethod
    def lose_client(self, directory: Path) -> None:
        """Take the client away while the writer is held. Nothing that either does later counts."""

    @abstractmethod
    def resume(self, directory: Path) -> None:
        """Make ``directory`` show what a fresh client finds there. The writer is dead by now."""

    def discard(self, directory: Path) -> None:
        remove_tree(directory)

    @abstractmethod
    def wait_for_server(self, directory: Path) -> bool:
        """Do what ``Storage.wait_for_server`` does."""

    @abstractmethod
    def evict(self, directory: Path) -> bool:
        """Do what ``Storage.evict`` does."""


@dataclass(frozen=True, eq=False)
class NetworkMount(Storage):
    """A mount whose client can be lost."""

    #: Its sites keep even bytes that were never flushed, perhaps only because the test sends them to
    #: the server: on Lustre, a read from a second client does that.
    keeps_unflushed: bool = field(default=False, kw_only=True)
    #: The sites of the ``fresh`` directories that this process has made.
    _sites: dict[Path, Site] = field(default_factory=dict, init=False, repr=False)

    @abstractmethod
    def site(self, room_bytes: int, for_faults: bool = True) -> AbstractContextManager[Site]:
        """Return a new site with this much room."""

    @abstractmethod
    def probed(self, faults: Collection[Fault]) -> "NetworkMount":
        """Return it with the answers of the probes that bear on these faults."""

    def with_facts(self, facts: MountFacts, **more: Any) -> Self:
        return replace(self, target=self.target.model_copy(update={"mount": facts}), **more)

    @property
    def facts(self) -> MountFacts:
        assert self.target.mount
        return self.target.mount

    @contextmanager
    def fresh(self, room_bytes: int) -> Iterator[Path]:
        with self.site(room_bytes, for_faults=False) as site:
            self._sites[site.root] = site
            try:
                yield site.root
            finally:
                del self._sites[site.root]

    # Of several ranks that share a directory, the one that made it does these two for all.
    def wait_for_server(self, directory: Path) -> bool:
        return directory not in self._sites or self._sites[directory].wait_for_server(directory)

    def evict(self, directory: Path) -> bool:
        return directory not in self._sites or self._sites[directory].evict(directory)

    def image_filesystem(self) -> FilesystemSpec:
        raise no_image_of_a_mount(self.target)


def service_of(site: Site) -> Service:
    """Return the site's service, or raise ``UntestableError`` if the server is the user's own."""
    if not site.service:
        raise UntestableError(
            "durabench can drop only the link to a server that it runs itself.",
            "Try the like of your mount, with --fs sshfs, s3fs, rclone or nfs.",
        )
    return site.service
