"""What is mounted where, read without touching any mount: a dead one would hang whoever asked it."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

_ESCAPE = re.compile(rb"\\([0-7]{3})")


@dataclass(frozen=True)
class Mount:
    point: Path
    filesystem: str
    source: str
    #: Those of the mount, then those of the superblock.
    options: tuple[str, ...]
    #: ``major:minor``; empty away from Linux.
    device_number: str = ""
    #: The folder of the filesystem that shows at ``point``.
    root: Path = Path("/")

    @property
    def is_fuse(self) -> bool:
        return self.filesystem.split(".")[0] in ("fuse", "fuseblk")


def parse_mountinfo(text: bytes) -> list[Mount]:
    mounts = []
    for line in text.split(b"\n"):
        if not line:
            continue
        fields = line.split(b" ")
        filesystem, source, shared = fields[fields.index(b"-", 6) + 1 :][:3]
        options = [_unescaped(option) for option in (fields[5] + b"," + shared).split(b",")]
        mounts.append(
            Mount(
                point=Path(_unescaped(fields[4])),
                filesystem=_unescaped(filesystem),
                source=_unescaped(source),
                options=tuple(dict.fromkeys(options)),
                device_number=fields[2].decode(),
                root=Path(_unescaped(fields[3])),
            )
        )
    return mounts


def _unescaped(field: bytes) -> str:
    return os.fsdecode(_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field))


def mount_table() -> list[Mount]:
    """Oldest first."""
    if sys.platform == "linux":
        try:
            return parse_mountinfo(Path("/proc/self/mountinfo").read_bytes())
        except FileNotFoundError:
            return []
    return [
        Mount(Path(part.mountpoint), part.fstype, part.device, tuple(part.opts.split(",")))
        for part in psutil.disk_partitions(all=True)
    ]


def mount_of(path: Path) -> Mount | None:
    """The mount that holds ``path``."""
    path = path.resolve()
    above = [mount for mount in mount_table() if path.is_relative_to(mount.point)]
    device = path.stat().st_dev
    # A later mount can hide a deeper one, which the device number gives away. btrfs subvolumes
    # and overlays report numbers that no mount has.
    number = f"{os.major(device)}:{os.minor(device)}"
    candidates = [mount for mount in above if mount.device_number == number] or above
    return max(reversed(candidates), key=lambda mount: len(mount.point.parts), default=None)
