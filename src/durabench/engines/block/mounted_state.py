"""Mounts the disk as one power cut would leave it, and describes that as a crash state."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from durabench.engines.block.digests import tree_digest
from durabench.engines.block.disk import DIRECTORY, Disk
from durabench.engines.block.losses import BLOCK_BYTES
from durabench.engines.block.recorder import DiskContents
from durabench.engines.extents import ExtentMap
from durabench.records.verdicts import Reason
from durabench.subjects.judge import CrashState
from durabench.system.linux.mounts import MountError

#: A mount that fails with one of these was refused by this machine, whatever the crash state holds.
_MACHINE_ERRORS = {errno.ENOMEM, errno.EBUSY, errno.EPERM, errno.EACCES, errno.EMFILE, errno.ENFILE}


@contextmanager
def mounted_state(
    disk: Disk, extents: ExtentMap, logs: tuple[Path, ...], state: Callable[..., CrashState]
) -> Iterator[CrashState]:
    """Yield what ``state`` makes of the directory, and of what else the mount has shown."""
    disk.load(DiskContents(extents, logs, disk.overlay, indexed=False))
    with ExitStack() as stack:
        try:
            root = stack.enter_context(disk.mounted())
        except MountError as error:
            if error.errno in _MACHINE_ERRORS:
                raise
            trouble = f"The filesystem did not mount: {error.strerror}"
            yield state(None, reason=Reason.UNMOUNTABLE, trouble=trouble)
        else:
            identify = partial(_identify, disk, logs) if disk.filesystem.row.plain_extents else None
            digest = tree_digest(root / DIRECTORY, identify)
            # The same files on a damaged filesystem are another state, since the next save may fail there.
            yield state(root / DIRECTORY, digest=digest if _takes_writes(root) else None)
    # A disk that failed under the loader would look just like a lost checkpoint.
    disk.recorder.check()


def _identify(disk: Disk, logs: tuple[Path, ...], ranges: list[range]) -> list[object | None]:
    """Name each range by the parts of the logs that it holds, unless recovery has written to it."""
    identities: list[object | None] = []
    for blocks, extents in zip(ranges, disk.recorder.locate(ranges), strict=True):
        if any(extent.log == len(logs) for extent in extents):
            identities.append(None)
            continue
        parts = [
            (start - blocks.start, end - start, logs[log].name, log_offset)
            for start, end, log, log_offset in extents
        ]
        identities.append(parts)
    return identities


def _takes_writes(root: Path) -> bool:
    try:
        with (root / "probe").open("xb", buffering=0) as file:
            file.write(bytes(BLOCK_BYTES))
            os.fsync(file.fileno())
    except OSError:
        return False
    return True
