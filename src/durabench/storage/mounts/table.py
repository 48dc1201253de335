"""The table of services, and the description of one that ``--fs`` names."""

import os
from dataclasses import dataclass

from durabench.records.errors import UntestableError
from durabench.storage.mounts.daemons import program_path
from durabench.storage.mounts.nfs import NFS
from durabench.storage.mounts.rclone import RCLONE
from durabench.storage.mounts.s3fs import S3FS
from durabench.storage.mounts.service import ServiceKind
from durabench.storage.mounts.sshfs import SSHFS

SERVICES = {kind.name: kind for kind in (SSHFS, S3FS, RCLONE, NFS)}


@dataclass(frozen=True)
class ServiceSpec:
    """A service to start: its kind, and its options."""

    name: str
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}:{','.join(self.options)}" if self.options else self.name

    @property
    def kind(self) -> ServiceKind:
        return SERVICES[self.name]


def parse_service(text: str) -> ServiceSpec | None:
    """Read ``sshfs`` or ``rclone:vfs-cache-mode=writes``. Return ``None`` if it names no service."""
    name, _, listed = text.partition(":")
    if not (kind := SERVICES.get(name.strip().lower())):
        return None
    options = tuple(filter(None, (option.strip() for option in listed.split(","))))
    return ServiceSpec(kind.name, kind.parse_options(options))


def obstacle_of(kind: ServiceKind) -> UntestableError | None:
    """Return why this machine cannot run a service, if it cannot."""
    if missing := {name: p for name, p in kind.programs.items() if not program_path(name)}:
        return UntestableError(
            f"--fs {kind.name} needs {' and '.join(missing)}, which this machine lacks.",
            f"Install {' and '.join(dict.fromkeys(missing.values()))}, or run make set-up-test.",
        )
    if os.geteuid() != 0:
        return UntestableError(
            f"--fs {kind.name} needs root, for its network namespace and its server's disk.",
            "Run with sudo, or test a mount of your own with --mount or --other-client.",
        )
    try:
        kind.check()
    except UntestableError as error:
        return error
    return None
