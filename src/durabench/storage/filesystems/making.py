"""Makes a scratch filesystem on a loop device, and explains why when this machine cannot."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.storage.filesystems.programs import find_program, program_failure, run_program
from durabench.storage.filesystems.spec import FilesystemSpec
from durabench.system.linux import loops, mounts

_MKFS_ATTEMPTS = 5


def check_mountable(filesystem: FilesystemSpec) -> None:
    """Raise ``UntestableError`` unless an image of this filesystem can be made and mounted."""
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
    find_program(filesystem.row.mkfs.split()[0], filesystem.row.package)


def make_filesystem(filesystem: FilesystemSpec, loop: loops.Loop) -> None:
    """Run mkfs on the device, and raise ``UntestableError`` if it fails."""
    row = filesystem.row
    command = [*row.mkfs.split(), *row.mkfs_arguments(dict(filesystem.features)), str(loop.path)]
    for _ in range(_MKFS_ATTEMPTS):
        status, complaint = run_program(command, row.package)
        if not (status and any(words in complaint for words in row.passing_complaints)):
            break
    if status:
        raise program_failure(f"{command[0]} failed ({complaint or status}).", row.package)


@contextmanager
def new_filesystem(filesystem: FilesystemSpec, loop: loops.Loop, point: Path) -> Iterator[Path]:
    """Make the filesystem on the device, and keep it mounted at ``point``."""
    make_filesystem(filesystem, loop)
    with ExitStack() as cleanup:
        try:
            cleanup.enter_context(
                mounts.mounted(filesystem.name, str(loop.path), filesystem.mount_options, point)
            )
        except mounts.MountError as error:
            raise refused(filesystem, error) from None
        yield point


def refused(filesystem: FilesystemSpec, error: mounts.MountError) -> Exception:
    """Return the error to raise when a filesystem that was just made does not mount."""
    if filesystem.options:
        return BadInputError(
            f"The kernel refused to mount {filesystem}: {error.strerror}. "
            f"See man 5 {filesystem.name} for its options."
        )
    return UntestableError(
        f"A new {filesystem.name} did not mount ({error.strerror}).",
        f"Use a kernel no older than {filesystem.row.package}, or choose another --fs.",
    )
