"""The filesystems that durabench can make in an image file. Another is one more row."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.names import choose, quoted
from durabench.records.schema import Note, Target
from durabench.records.sizes import MIB
from durabench.system.linux import loops, mounts

_BTRFS_START_SYNC, _BTRFS_WAIT_SYNC = 0x80089418, 0x40089416
_MKFS_WAIT_S = 300
_OPTION = re.compile(r"[\w-]{1,64}(=[\w.:+@-]{1,128})?", re.ASCII)
_REFUSED = {
    "would let a damaged scratch image halt this machine": r"\w*errors=panic",
    "names a device other than the scratch image": r"(source|logdev|rtdev|device|journal_(dev|path))=.*",
    "would leave nothing to write on, or skip the recovery under test": r"ro|norecovery|noload",
}
_CARRIED_BY_ALL = "sync dirsync lazytime noatime discard nodiscard"


def _commit_by_fsync(neighbour: int) -> None:
    """One journal serves all files, so flushing any of them commits what the others have pending."""
    os.write(neighbour, b".")
    os.fsync(neighbour)


def _commit_btrfs(neighbour: int) -> None:
    """Here an fsync writes only a log of its own file, and leaves the transaction open."""
    transaction = fcntl.ioctl(neighbour, _BTRFS_START_SYNC, bytes(8))
    fcntl.ioctl(neighbour, _BTRFS_WAIT_SYNC, transaction)


@dataclass(frozen=True)
class Filesystem:
    mkfs: str
    package: str
    #: Commits the journal as its timer would, given a file of ours that is open for appending.
    commit: Callable[[int], None]
    #: The options of a real mount that bear on what a crash leaves, and hold on an image too.
    carried: str
    #: Needed on a scratch image, whatever the user asks for.
    own_options: tuple[str, ...] = ()
    #: What an image needs beyond its files: the least size, the journal and the reserves.
    overhead_bytes: int = 512 * MIB


FILESYSTEMS = {
    # Small images would get 1 KiB blocks, and lazy initialisation would write during the trial.
    "ext4": Filesystem(
        "mkfs.ext4 -qF -b 4096 -I 256 -E nodiscard,lazy_itable_init=0,lazy_journal_init=0",
        "e2fsprogs",
        _commit_by_fsync,
        "data barrier nobarrier commit delalloc nodelalloc auto_da_alloc noauto_da_alloc data_err "
        "dioread_lock dioread_nolock nodioread_nolock journal_checksum journal_async_commit",
    ),
    "xfs": Filesystem(
        "mkfs.xfs -qfK", "xfsprogs", _commit_by_fsync, "wsync allocsize logbufs", ("nouuid",)
    ),
    "btrfs": Filesystem(
        "mkfs.btrfs -qfK",
        "btrfs-progs",
        _commit_btrfs,
        "barrier nobarrier commit compress compress-force nodatacow nodatasum flushoncommit "
        "notreelog autodefrag max_inline",
        overhead_bytes=1024 * MIB,
    ),
}


@dataclass(frozen=True)
class FilesystemSpec:
    name: str
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}:{','.join(self.options)}" if self.options else self.name

    @property
    def row(self) -> Filesystem:
        return FILESYSTEMS[self.name]

    @property
    def mount_options(self) -> tuple[str, ...]:
        return (*self.row.own_options, *self.options)


def parse_filesystem(text: str) -> FilesystemSpec:
    """Reads ``ext4`` or ``ext4:data=writeback,commit=1``. The kernel has the last word on options."""
    name, _, listed = text.partition(":")
    name = choose("filesystem", name, FILESYSTEMS)
    options = tuple(filter(None, (option.strip() for option in listed.split(","))))
    for option in options:
        for reason, pattern in _REFUSED.items():
            if re.fullmatch(pattern, option, re.IGNORECASE):
                raise BadInputError(f"The mount option {quoted(option)} {reason}. Leave it out.")
        if not _OPTION.fullmatch(option):
            raise BadInputError(
                f"{quoted(option)} is not a mount option. Write them like ext4:data=writeback,commit=1."
            )
    return FilesystemSpec(name, options)


def like_target(target: Target) -> FilesystemSpec | None:
    """The nearest scratch filesystem. Features chosen when the target was made do not carry over."""
    row = FILESYSTEMS.get(target.filesystem)
    if row is None:
        return None
    carried = f"{_CARRIED_BY_ALL} {row.carried}".split()
    options = (option for option in target.mount_options.split(",") if _OPTION.fullmatch(option))
    return FilesystemSpec(
        target.filesystem, tuple(option for option in options if option.split("=")[0] in carried)
    )


def unlike_target(target: Target) -> list[Note]:
    """How ``like_target``'s filesystem is known to be kinder than the target itself."""
    device = Path(os.path.realpath(target.device)).name
    try:
        journal = Path("/sys/fs/ext4", device, "journal_task").read_text().strip()
    except OSError:
        return []
    if journal != "<none>":
        return []
    return [
        Note(
            message=f"{target.name} is ext4 without a journal, and power cuts are made on ext4 with "
            "one: a real cut there can do more damage than these verdicts show.",
            remedy="Keep checkpoints on a filesystem with a journal, or also run crash --engine model.",
        )
    ]


def _mkfs(filesystem: FilesystemSpec) -> list[str]:
    name, *arguments = filesystem.row.mkfs.split()
    if program := shutil.which(name):
        return [program, *arguments]
    raise UntestableError(
        f"{name} is not on PATH.", f"Install {filesystem.row.package}, and put its sbin on PATH."
    )


def check_mountable(filesystem: FilesystemSpec) -> None:
    """Raises ``UntestableError`` unless an image of this filesystem can be made and mounted."""
    if sys.platform != "linux":
        raise UntestableError("Scratch filesystems need Linux.", "Run this on Linux.")
    if os.geteuid() != 0:
        raise UntestableError(
            "Mounting a scratch filesystem needs root.",
            "Run with sudo, or give crash or audit --engine model, which needs no privileges.",
        )
    try:
        mounts.probe(filesystem.name)
    except PermissionError:
        raise UntestableError(
            "This process may not mount filesystems.",
            "Give the container --privileged, or give crash or audit --engine model.",
        ) from None
    except OSError as error:
        raise UntestableError(
            f"This kernel cannot mount {filesystem.name} ({error.strerror}).",
            f"Run modprobe {filesystem.name} on Linux 5.8 or later, or choose another --fs.",
        ) from None
    if not os.access(loops.CONTROL, os.W_OK):
        raise UntestableError(
            f"There are no loop devices ({loops.CONTROL} is missing).",
            "Run modprobe loop, or give the container --privileged -v /dev:/dev.",
        )
    _mkfs(filesystem)


def make_filesystem(filesystem: FilesystemSpec, loop: loops.Loop) -> None:
    command = [*_mkfs(filesystem), str(loop.path)]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_MKFS_WAIT_S,
            check=False,
        )
        said = " ".join(done.stderr.decode(errors="replace").split())[-300:]
        problem = f"failed ({said or done.returncode})" if done.returncode else ""
    except subprocess.TimeoutExpired:
        problem = f"hung for {_MKFS_WAIT_S} s"
    if problem:
        raise UntestableError(
            f"{Path(command[0]).name} {problem}.",
            f"Check the free space, and that {filesystem.row.package} works.",
        )


def refused(filesystem: FilesystemSpec, error: mounts.MountError) -> Exception:
    """What it means that a filesystem just made did not mount."""
    if filesystem.options:
        return BadInputError(
            f"The kernel refused to mount {filesystem}: {error.strerror}. "
            f"See man 5 {filesystem.name} for its options."
        )
    return UntestableError(
        f"A new {filesystem.name} did not mount ({error.strerror}).",
        f"Use a kernel no older than {filesystem.row.package}, or choose another --fs.",
    )
