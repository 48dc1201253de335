"""rclone's mount. With no cache it streams a file to the server. With one, it uploads the file later."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from durabench.storage.mounts import fuse_service, minio
from durabench.storage.mounts.daemons import LOOPBACK, Network
from durabench.storage.mounts.service import ServiceKind

#: rclone's remote control, which shows its queue of uploads, listens here.
_CONTROL_PORT = 9200
#: An upload that is given this time, in seconds from now, begins at once.
_LONG_AGO_S = -1_000_000


class _Client(fuse_service.ClientProgram):
    environment: ClassVar[Mapping[str, str]] = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "RCLONE_CONFIG_STORE_TYPE": "s3",
        "RCLONE_CONFIG_STORE_PROVIDER": "Minio",
        "RCLONE_CONFIG_STORE_ENV_AUTH": "false",
        "RCLONE_CONFIG_STORE_ACCESS_KEY_ID": minio.KEY,
        "RCLONE_CONFIG_STORE_SECRET_ACCESS_KEY": minio.SECRET,
    }

    def command(self, port: int, data: Path, point: Path, options: Sequence[str]) -> Sequence[str]:
        return [
            *("rclone", "mount", f"store:{minio.BUCKET}", str(point), "--cache-dir=cache"),
            *(f"--s3-endpoint=http://{LOOPBACK}:{port}", "--config="),
            *("--rc", f"--rc-addr={LOOPBACK}:{_CONTROL_PORT}"),
            *(f"--{option}" for option in options),
        ]

    def uploaded(self, network: Network, hurry: bool) -> bool:
        ask = partial(network.request, _CONTROL_PORT, "POST")
        status, answer = ask("/vfs/stats")
        if status != 200:
            return False
        cache = json.loads(answer).get("diskCache", {})
        if hurry and cache.get("uploadsQueued"):
            # rclone before 1.68 has no such command, and its uploads begin in their own time.
            for upload in json.loads(ask("/vfs/queue")[1] or "{}").get("queue", []):
                ask(f"/vfs/queue-set-expiry?id={upload['id']}&expiry={_LONG_AGO_S}")
        return not (cache.get("uploadsQueued") or cache.get("uploadsInProgress"))


RCLONE = ServiceKind(
    name="rclone",
    summary="rclone's mount on a MinIO server",
    programs={"rclone": "rclone", "fusermount3": "fuse3", **minio.PROGRAMS},
    parse_options=fuse_service.options_except(
        r"cache-dir|temp-dir|config|daemon|rc(-.*)?|s3-endpoint|s3-env-auth|log-file|read-only",
        "rclone:vfs-cache-mode=writes",
    ),
    start=partial(fuse_service.started, minio.Minio(), _Client()),
    client_remedy="Mount it with --vfs-cache-mode off, under which close returns only after the "
    "upload. With a cache, neither fsync nor close sends anything.",
    server_remedy=minio.REMEDY,
    check=fuse_service.check_machine,
    timing_caveat=fuse_service.ON_LOOPBACK,
)
