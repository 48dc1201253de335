"""Lists what is mounted where.

The list comes from the kernel's table, with no call on the mounts themselves, because any call on a
mount whose server has died can hang.
"""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

#: The kernel writes a space or a line break in a path as a backslash and three octal digits.
_ESCAPE = re.compile(rb"\\([0-7]{3})")


@dataclass(frozen=True)
class Mount:
    """One line of the system's table of mounts."""

    point: Path
    filesystem: str
    source: str
    #: The mount's own options, followed by those of its filesystem.
    options: tuple[str, ...]
    #: ``major:minor``. It is empty on systems other than Linux.
    device_number: str = ""
    #: The folder of the filesystem that shows at ``point``.
    root: Path = Path("/")

    @property
    def is_fuse(self) -> bool:
        return self.filesystem.split(".")[0] in ("fuse", "fuseblk")


def parse_mountinfo(text: bytes) -> list[Mount]:
    """Parse the contents of ``/proc/PID/mountinfo``."""
    mounts = []
    for line in text.split(b"\n"):
        if not line:
            continue
        _, _, device_number, root, point, own_options, *rest = line.split(b" ")
        # Any number of optional fields come next, and a dash ends them.
        filesystem, source, shared_options, *_ = rest[rest.index(b"-") + 1 :]
        options = map(_unescaped, (own_options + b"," + shared_options).split(b","))
        mounts.append(
            Mount(
                point=Path(_unescaped(point)),
                filesystem=_unescaped(filesystem),
                source=_unescaped(source),
                options=tuple(dict.fromkeys(options)),
                device_number=device_number.decode(),
                root=Path(_unescaped(root)),
            )
        )
    return mounts


def _unescaped(field: bytes) -> str:
    return os.fsdecode(_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field))


def mount_table() -> list[Mount]:
    """Return the mounts that this process can see, oldest first."""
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
    """Return the mount that holds ``path``."""
    path = path.resolve()
    above = [mount for mount in mount_table() if path.is_relative_to(mount.point)]
    device = path.stat().st_dev
    # A later mount can hide a deeper one, so prefer the mounts with the path's device number. There
    # may be none: btrfs subvolumes and overlays report numbers that no mount has.
    number = f"{os.major(device)}:{os.minor(device)}"
    candidates = [mount for mount in above if mount.device_number == number] or above
    return max(reversed(candidates), key=lambda mount: len(mount.point.parts), default=None)
