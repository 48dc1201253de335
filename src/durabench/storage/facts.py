"""Facts about a directory on the storage under test, and what they mean for its figures."""

import os
import re
import shutil
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.records.schema import Note, Target
from durabench.records.targets import (
    MEMORY_FILESYSTEMS,
    OVERLAY_FILESYSTEMS,
    is_remote,
    option_without_flushes,
)
from durabench.storage.devices import block_devices, write_cache
from durabench.storage.filesystems.ext4_superblock import has_journal
from durabench.system.linux.mount_table import mount_of
from durabench.system.scratch.folders import scratch_folder, unwritable

#: What ``free_bytes`` returns for a filesystem that does not report its size.
UNLIMITED_BYTES = 2**62
_PROBE_BYTES = 64 * 1024
_MEMORY_DEVICE = re.compile(r"/dev/z?ram\d+")
#: Result files get shared, so options that name a person, a host or a secret stay out of them.
_PRIVATE_OPTION = re.compile(
    r"pass|secret|key|token|cred|auth|sig|addr|host|server|domain|dir\+?$|context$"
    r"|^(user|username|u?name|unc|ip|subvol|prefixpath)$"
)
_PLAIN_VALUE = re.compile(r"[\w.:+-]*", re.ASCII)


def check_directory(path: Path) -> None:
    """Raise ``BadInputError`` unless a file can really be written in the directory."""
    with scratch_folder(path) as folder:
        try:
            (folder / "probe").write_bytes(os.urandom(_PROBE_BYTES))
        except OSError as error:
            raise BadInputError(unwritable(path, error)) from None


def free_bytes(path: Path) -> int:
    """Return how much can be written there without using the space that is reserved for root."""
    usage = shutil.disk_usage(path)
    if usage.total:
        return usage.free
    # ramfs and many FUSE filesystems report no size at all, which does not mean that they are full.
    return UNLIMITED_BYTES


def describe_target(path: Path, name: str) -> Target:
    """Return the record of the storage that holds ``path``. This needs no privileges."""
    mount = mount_of(path)
    if mount is None:
        return Target(name=name, filesystem="unknown")
    # A source that is not a device is a server's address or a path on it, which must stay private.
    device = mount.source if mount.source.startswith("/dev/") else ""
    return Target(
        name=name,
        filesystem=mount.filesystem,
        mount_options=",".join(filter(_is_public, mount.options)),
        device=device,
        write_cache=write_cache(block_devices(mount)),
        volatile=mount.filesystem in MEMORY_FILESYSTEMS or bool(_MEMORY_DEVICE.fullmatch(device)),
        journal=_keeps_a_journal(path, mount.filesystem),
    )


def _is_public(option: str) -> bool:
    """Return whether a mount option may go into a result file."""
    key, equals, value = option.partition("=")
    if not _PLAIN_VALUE.fullmatch(key):
        return False
    return not equals or (not _PRIVATE_OPTION.search(key) and bool(_PLAIN_VALUE.fullmatch(value)))


def _keeps_a_journal(path: Path, filesystem: str) -> bool | None:
    """Return ``None`` where it is unknown, or where the filesystem has another way to recover."""
    if filesystem in ("ext3", "ext4"):
        return has_journal(path.stat().st_dev)
    return {"ext2": False, "xfs": True}.get(filesystem)


def warnings(target: Target) -> list[Note]:
    """Return a note on each way in which this target differs from an ordinary disk."""
    options = set(target.mount_options.split(","))
    no_flushes = option_without_flushes(target.filesystem, target.mount_options)
    on_a_disk = "Name a directory on the disk that will hold the checkpoints."
    cases = [
        (
            target.volatile,
            f"is in memory ({target.filesystem}): flushes do nothing, and a power cut loses it all.",
            on_a_disk,
        ),
        (
            target.filesystem in OVERLAY_FILESYSTEMS,
            "is an overlay, as in a container: the disk under it is hidden, and its files go with it.",
            "Mount a volume from the real disk, and name a directory on that.",
        ),
        (
            bool(no_flushes),
            f"is mounted with {no_flushes}: fsync does not reach the medium, so it looks fast and "
            "may keep nothing.",
            "Mount it without that option, unless the drive's cache survives a power cut.",
        ),
        (
            target.journal is False,
            f"is {target.filesystem} without a journal: a power cut can damage files that were "
            "flushed long before, and the next boot can stop until someone runs fsck.",
            "Keep checkpoints on a filesystem with a journal, or add one with tune2fs -j.",
        ),
        (
            "data=writeback" in options,
            "is mounted with data=writeback: after a crash, an unflushed file can hold stale blocks.",
            "Mount it with data=ordered, or use only strategies that flush.",
        ),
        (
            "sync" in options,
            "is mounted with sync: every write is flushed, so saves without fsync are slow too.",
            "Mount it without sync to see what a flush costs.",
        ),
        (
            is_remote(target),
            f"is not known to be a local disk ({target.filesystem}). Another program or machine may "
            "answer a flush early, and serve a cold read from its own cache.",
            "Check how the server handles flushes, and try a bank larger than its memory.",
        ),
        (
            target.device.startswith("/dev/loop") and not target.image,
            "is on a loop device: its figures include the cache of the filesystem under it.",
            on_a_disk,
        ),
    ]
    return [
        Note(message=f"{target.name} {message}", remedy=remedy)
        for applies, message, remedy in cases
        if applies
    ]
