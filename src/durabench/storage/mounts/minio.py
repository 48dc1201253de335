"""MinIO on one disk, as the S3 server of the object-store mounts."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from durabench.storage.mounts.daemons import LOOPBACK, Network
from durabench.storage.mounts.fuse_service import SERVER_PORT, ServerProgram

#: These keys are dummies, for a server that nothing outside its namespace can reach.
BUCKET, KEY, SECRET = "checkpoints", "testkey", "testsecret"
PROGRAMS = {"minio": "conda-forge's minio-server"}
REMEDY = (
    "This is MinIO on one disk. Use a store that promises durability when it answers, such as a "
    "replicated one, and keep several checkpoints."
)


class Minio(ServerProgram):
    """Serves one bucket."""

    environment: ClassVar[Mapping[str, str]] = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    change = re.compile(rb"(PUT|POST|DELETE) /")

    def command(self, data: Path) -> Sequence[str]:
        (data / BUCKET).mkdir(parents=True, exist_ok=True)
        return ["minio", "server", "--quiet", "--address", f"{LOOPBACK}:{SERVER_PORT}", str(data)]

    def ready(self, network: Network) -> bool:
        return network.request(SERVER_PORT, "GET", "/minio/health/cluster")[0] == 200
