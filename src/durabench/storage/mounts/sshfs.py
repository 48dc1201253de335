"""sshfs on OpenSSH's SFTP server. They talk over plain TCP, so that no keys and no sshd are needed."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from durabench.storage.mounts import fuse_service
from durabench.storage.mounts.daemons import LOOPBACK, program_path
from durabench.storage.mounts.service import ServiceKind


class _Server(fuse_service.ServerProgram):
    #: A request has four bytes of length, and then its type: remove, mkdir, rmdir, rename, or an
    #: extension such as the POSIX rename. Writes are left out, because many are in flight at once.
    change = re.compile(rb"\0\0..[\x0d\x0e\x0f\x12\xc8]", re.DOTALL)

    def command(self, data: Path) -> Sequence[str]:
        listen = f"TCP-LISTEN:{fuse_service.SERVER_PORT},bind={LOOPBACK},reuseaddr,nodelay,fork"
        return ["socat", listen, f"EXEC:{program_path('sftp-server')},nofork"]


class _Client(fuse_service.ClientProgram):
    def command(self, port: int, data: Path, point: Path, options: Sequence[str]) -> Sequence[str]:
        listed = ",".join([f"directport={port}", *options])
        return ["sshfs", "-f", "-o", listed, f"{LOOPBACK}:{data}", str(point)]


SSHFS = ServiceKind(
    name="sshfs",
    summary="sshfs on OpenSSH's SFTP server",
    programs={"sshfs": "sshfs", "sftp-server": "openssh-sftp-server", "socat": "socat"},
    parse_options=fuse_service.options_except(
        r"directport|port|passive|slave|vsock|ssh-command|sftp-server|ro", "sshfs:reconnect"
    ),
    start=partial(fuse_service.started, _Server(), _Client()),
    client_remedy="Mount sshfs with its default options, under which fsync reaches the server.",
    server_remedy="Use OpenSSH 6.5 or later on the server, since earlier versions cannot flush.",
    check=fuse_service.check_machine,
    timing_caveat=fuse_service.ON_LOOPBACK,
)
