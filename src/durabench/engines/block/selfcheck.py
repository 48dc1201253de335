"""Proves on this kernel that the engine keeps what was flushed, and loses what was not."""

import os
from pathlib import Path

from durabench.engines.block.disk import Disk
from durabench.engines.block.log import Kind, data_path, index_path, read_log, replayed
from durabench.engines.block.recorder import DiskContents
from durabench.records.errors import UntestableError
from durabench.storage.filesystems import refused
from durabench.system.linux.cache import flush_tree
from durabench.system.linux.mounts import MountError

# Another program's sync can write back the file that must be lost.
_ATTEMPTS = 3


def self_check(disk: Disk, folder: Path) -> None:
    """``disk`` has no mount options: those are under test, and may well lose flushed data."""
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
    log, data = folder / "check", os.urandom(64 * 1024)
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
    flushed = max(index for index, request in enumerate(requests) if request.kind is Kind.FLUSH)
    disk.load(
        DiskContents(replayed(requests[:flushed], 0), (log,), folder / "overlay", indexed=False)
    )
    with disk.mounted() as root:
        files = (root / "flushed", root / "unflushed")
        survived = {path.name for path in files if path.exists() and path.read_bytes() == data}
    data_path(log).unlink()
    index_path(log).unlink()
    return survived
