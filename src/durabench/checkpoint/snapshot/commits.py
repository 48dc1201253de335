"""Commit files. An epoch's commit is written once every node's file of that epoch is durable."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.files import errors_naming
from durabench.checkpoint.io.replace import replacing

_VERSION = 1
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Commit:
    """The contents of a commit file."""

    epoch: int
    #: The number of this save. It finds the latest epoch, which after a job has gone back is not the
    #: highest.
    serial: int
    db_type: str
    #: The CRC-32 of each node's file, or ``None`` if its ``db_type`` has checksums of its own.
    nodes: dict[str, int | None]


def write(commit: Commit, path: Path) -> None:
    fields = {"version": _VERSION, **asdict(commit)}
    with replacing(path) as file:
        file.write(json.dumps({**fields, "crc32": _crc_of(fields)}).encode() + b"\n")


def read(path: Path, epoch: int) -> Commit:
    try:
        with errors_naming(path):
            fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or fields.pop("crc32", None) != _crc_of(fields):
            raise ValueError("it fails its checksum")
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is damaged: {error}.") from error
    if fields.pop("version") != _VERSION:
        raise ValueError(f"{path} is from a newer durabench. Upgrade to read it.")
    if fields["epoch"] != epoch:
        raise DamagedCheckpointError(f"{path} is damaged: it is for epoch {fields['epoch']}.")
    return Commit(**fields)


def crc_of_file(path: Path) -> int:
    crc, buffer = 0, memoryview(bytearray(_READ_BYTES))
    with path.open("rb", buffering=0) as file, errors_naming(path):
        while count := file.readinto(buffer):
            crc = crc32(buffer[:count], crc)
    return crc


def _crc_of(fields: object) -> int:
    return crc32(json.dumps(fields, sort_keys=True).encode())
