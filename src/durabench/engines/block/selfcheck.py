"""Proves on this kernel that the engine keeps what was flushed, and loses what was not."""

import os
from pathlib import Path

from durabench.engines.block.disk import Disk
from durabench.engines.block.log import Kind, data_path, index_path, read_log, replayed
from durabench.engines.block.recorder import DiskContents
from durabench.records.errors import UntestableError
from durabench.records.sizes import KIB
from durabench.storage.filesystems import refused
from durabench.system.linux.cache import flush_tree
from durabench.system.linux.mounts import MountError

#: A sync by another program can write back the file that must be lost, so a failure is retried.
_ATTEMPTS = 3
#: This is too large for any filesystem to store in a file's metadata.
_FILE_BYTES = 64 * KIB
#: The number by which the crash state's extents refer to its one log.
_ONLY_LOG = 0


def self_check(disk: Disk, folder: Path) -> None:
    """Raise ``UntestableError`` unless a cut keeps a flushed file and loses an unflushed one.

    Pass a disk without mount options. They are part of what the user is testing, and some of them
    really do lose flushed data.
    """
    for _ in range(_ATTEMPTS):
        survived = _survivors(disk, folder)
        if survived == {"flushed"}:
            return
    wrong = (
        "kept a write that was never flushed" if "flushed" in survived else "lost a flushed write"
    )
    raise UntestableError(
        f"The block engine failed its own check on {disk.filesystem.name}: it {wrong}.",
        "On this kernel, give crash or audit --engine model.",
    )


def _survivors(disk: Disk, folder: Path) -> set[str]:
    """Write two files and flush one, cut the power, and return the names of those that are whole."""
    log, data = folder / "check", os.urandom(_FILE_BYTES)
    disk.format(log)
    try:
        with disk.mounted() as root:
            (root / "flushed").write_bytes(data)
            flush_tree(root)
            (root / "unflushed").write_bytes(data)
            cut = disk.recorder.requests
    except MountError as error:
        raise refused(disk.filesystem, error) from None
    requests = read_log(log)[:cut]
    last_flush = max(index for index, request in enumerate(requests) if request.kind is Kind.FLUSH)
    extents = replayed(requests[:last_flush], _ONLY_LOG)
    disk.load(DiskContents(extents, (log,), disk.overlay, indexed=False))
    with disk.mounted() as root:
        files = (root / "flushed", root / "unflushed")
        survived = {path.name for path in files if path.exists() and path.read_bytes() == data}
    data_path(log).unlink()
    index_path(log).unlink()
    return survived
