"""A mount whose server and client durabench runs itself, as storage. ``--fs`` asks for one."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import MountFacts, Note, Target
from durabench.records.sizes import MIB
from durabench.records.verdicts import EngineName, Fault
from durabench.storage.abilities import refused_calls
from durabench.storage.directory import Directory
from durabench.storage.mounts.probes import PROBE_ROOM_BYTES, MountProbes
from durabench.storage.mounts.service import Service, ServiceSettings
from durabench.storage.mounts.site import NetworkMount, Site
from durabench.storage.mounts.table import ServiceSpec, obstacle_of
from durabench.system.scratch.folders import scratch_folder

#: Files lie on the server's disk, in the copy of it that a power cut makes, and in the client's cache.
_COPIES, _EMPTY_DISKS_BYTES = 3, 256 * MIB


class _ServedSite(Site):
    service: Service

    def __init__(self, service: Service) -> None:
        self.service, self.root = service, service.point / "work"
        self.root.mkdir()

    def settle(self) -> None:
        self.service.flush_server()

    def lose_client(self, directory: Path) -> None:
        self.service.kill_client()

    def resume(self, directory: Path) -> None:
        self.service.start_client()
        # An object store keeps no empty folder.
        directory.mkdir(parents=True, exist_ok=True)

    def wait_for_server(self, directory: Path) -> bool:
        self.service.wait_for_uploads()
        return True

    def evict(self, directory: Path) -> bool:
        """The load that follows can then find only what had reached the server."""
        self.lose_client(directory)
        self.resume(directory)
        self.settle()
        return self.service.evict_server()


@dataclass(frozen=True, eq=False)
class Served(NetworkMount):
    """A service that is started anew, in a folder in the user's directory, each time that it is used."""

    spec: ServiceSpec = field(kw_only=True)

    power_cut_engine = EngineName.MOUNT
    mounted_by_us = True

    @classmethod
    def on(cls, host: Directory, spec: ServiceSpec) -> "Served":
        kind = spec.kind
        facts = MountFacts(
            access="served",
            summary=kind.summary,
            client_remedy=kind.client_remedy,
            server_remedy=kind.server_remedy,
        )
        target = Target(name=f"{spec} on loopback", filesystem=str(spec), mount=facts)
        unavailable = obstacle_of(kind)
        return cls(host.directory, target, hosts=host.hosts, spec=spec, unavailable=unavailable)

    @contextmanager
    def site(self, room_bytes: int, for_faults: bool = True) -> Iterator[Site]:
        if self.unavailable:
            raise self.unavailable
        with scratch_folder(self.directory) as folder:
            settings = ServiceSettings(folder, self.spec.options, room_bytes, for_faults)
            with self.spec.kind.start(settings) as service:
                yield _ServedSite(service)

    def probed(self, faults: Collection[Fault]) -> "Served":
        with ExitStack() as stack:
            try:
                site = stack.enter_context(self.site(PROBE_ROOM_BYTES))
            except UntestableError as error:
                if self.spec.options:
                    raise BadInputError(f"--fs {self.spec} did not start. {error}") from None
                raise
            refused = refused_calls(site.root)
            facts = MountProbes(site, refused).facts(self.facts, faults)
        return self.with_facts(facts, refused={**self.refused, **refused})

    def disk_bytes(self, room_bytes: int) -> int:
        return _COPIES * room_bytes + _EMPTY_DISKS_BYTES

    def memory_bytes(self) -> int:
        return self.spec.kind.memory_bytes

    def timing_notes(self, directory: Path) -> list[Note]:
        return [Note(message=f"{self.target.name}: {self.spec.kind.timing_caveat}")]
