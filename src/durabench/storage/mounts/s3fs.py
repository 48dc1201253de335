"""s3fs, which uploads a file when it is flushed or closed, and renames by a copy and a deletion."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from durabench.storage.mounts import fuse_service, minio
from durabench.storage.mounts.daemons import LOOPBACK
from durabench.storage.mounts.service import ServiceKind


class _Client(fuse_service.ClientProgram):
    environment: ClassVar[Mapping[str, str]] = {
        "AWSACCESSKEYID": minio.KEY,
        "AWSSECRETACCESSKEY": minio.SECRET,
    }

    def command(self, port: int, data: Path, point: Path, options: Sequence[str]) -> Sequence[str]:
        own = [f"url=http://{LOOPBACK}:{port}", "use_path_request_style", "tmpdir=."]
        return ["s3fs", minio.BUCKET, str(point), "-f", "-o", ",".join([*own, *options])]


S3FS = ServiceKind(
    name="s3fs",
    summary="s3fs on a MinIO server",
    programs={"s3fs": "s3fs", **minio.PROGRAMS},
    parse_options=fuse_service.options_except(
        r"url|host|bucket|tmpdir|passwd-file|profile|logfile|iam-role|ecs|ibm-iam-.*|ro",
        "s3fs:multipart_size=20",
    ),
    start=partial(fuse_service.started, minio.Minio(), _Client()),
    client_remedy="Mount s3fs with its default options, under which close uploads the file.",
    server_remedy=minio.REMEDY,
    check=fuse_service.check_machine,
    timing_caveat=fuse_service.ON_LOOPBACK,
)
