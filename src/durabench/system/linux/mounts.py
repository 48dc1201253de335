"""Mounts and unmounts filesystems with the kernel's own system calls.

This is faster than starting ``mount`` for every crash state, and a refusal comes with its reason.
"""

import ctypes
import errno
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from durabench.records.errors import UntestableError
from durabench.system.linux.libc import AT_FDCWD, LIBC, checked
from durabench.system.processes.children import ChildError, call_forked, uninterrupted

_T = TypeVar("_T")

#: Flags for ``try_unmount``: abort the requests in flight, or unmount once the last user has gone.
FORCE, DETACH = 1, 2

# These system calls have the same numbers on every architecture.
_MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT = 429, 430, 431, 432
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_CLOSE_ON_EXEC, _FROM_DESCRIPTOR = 1, 4
_NO_FOLLOW = 8
_NEW_MOUNT_NAMESPACE = 0x20000
_RECURSIVE, _SLAVE = 0x4000, 0x80000
#: Options that belong to the mount and not to the filesystem, with their ``MOUNT_ATTR_*`` bits.
_ATTRIBUTES = {"nosuid": 2, "nodev": 4, "noexec": 8, "noatime": 0x10, "strictatime": 0x20}
_ATTRIBUTES |= {"nodiratime": 0x80, "defaults": 0, "relatime": 0, "atime": 0, "exec": 0}
_BUSY_WAIT_S, _BUSY_POLL_S = 2.0, 0.01
_TRIAL_WAIT_S = 600.0
_MESSAGE_BYTES = 8192
#: The kernel starts each error message on a filesystem context with this.
_ERROR_PREFIX = "e "
_QUOTED_LOG_LINES = 2


class MountError(OSError):
    """The kernel refused a mount. ``strerror`` holds its explanation, if it gave one."""


@contextmanager
def _closed(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def mounted(
    kind: str,
    source: str,
    options: Sequence[str],
    point: Path,
    before_attach: Callable[[int], None] | None = None,
) -> Iterator[Path]:
    """Mount a filesystem at ``point`` until the block ends. Raises ``MountError`` if it is refused.

    ``before_attach`` is called with a descriptor for the filesystem's root, before that has a path.
    """
    with ExitStack() as cleanup:
        with _closed(_create(kind, source, options)) as root:
            if before_attach:
                before_attach(root)
            with uninterrupted():
                target = os.fsencode(point)
                checked(LIBC.syscall(_MOVE_MOUNT, root, b"", AT_FDCWD, target, _FROM_DESCRIPTOR))
                cleanup.callback(_unmount, point)
        yield point


def _create(kind: str, source: str, options: Sequence[str]) -> int:
    """Make a mount that is not attached anywhere yet, and return a descriptor for its root."""
    attributes = sum(_ATTRIBUTES.get(option, 0) for option in set(options))
    settings = [f"source={source}", *(option for option in options if option not in _ATTRIBUTES)]
    with (
        _closed(checked(LIBC.syscall(_FSOPEN, kind.encode(), _CLOSE_ON_EXEC))) as context,
        _kernel_log(Path(source).name) as logged,
    ):
        try:
            for setting in settings:
                key, equals, value = os.fsencode(setting).partition(b"=")
                command = (_SET_STRING, key, value) if equals else (_SET_FLAG, key, None)
                checked(LIBC.syscall(_FSCONFIG, context, *command, 0))
            checked(LIBC.syscall(_FSCONFIG, context, _CREATE, None, None, 0))
            return checked(LIBC.syscall(_FSMOUNT, context, _CLOSE_ON_EXEC, attributes))
        except OSError as error:
            errors = [
                line.removeprefix(_ERROR_PREFIX).strip()
                for line in _messages(context)
                if line.startswith(_ERROR_PREFIX)
            ]
            reason = "; ".join(errors or logged()[-_QUOTED_LOG_LINES:]) or error.strerror
            raise MountError(error.errno, reason) from None


def _messages(descriptor: int) -> Iterator[str]:
    with suppress(OSError):
        while message := os.read(descriptor, _MESSAGE_BYTES):
            yield message.decode(errors="replace")


@contextmanager
def _kernel_log(device: str) -> Iterator[Callable[[], list[str]]]:
    """Yield a function that returns what the kernel has since logged about ``device``.

    Many refusals to mount are explained only in that log.
    """
    try:
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        yield list
        return

    def lines() -> list[str]:
        texts = (record.partition(";")[2].partition("\n")[0] for record in _messages(log))
        return [text for text in texts if f"{device})" in text or f"{device} " in text]

    with _closed(log):
        with suppress(OSError):
            os.lseek(log, 0, os.SEEK_END)
        yield lines


def try_unmount(point: Path, flags: int = 0) -> bool:
    """Unmount ``point`` without following a symlink, and return whether that worked."""
    return not LIBC.umount2(os.fsencode(point), flags | _NO_FOLLOW)


def _unmount(point: Path) -> None:
    """Unmount ``point``. If it stays busy, detach it, so that it goes when its last user does."""
    deadline_s = time.monotonic() + _BUSY_WAIT_S
    with uninterrupted():
        while not try_unmount(point):
            if ctypes.get_errno() != errno.EBUSY or time.monotonic() > deadline_s:
                try_unmount(point, DETACH)
                return
            time.sleep(_BUSY_POLL_S)


def keep_mounts_private() -> None:
    """Enter a new mount namespace, so that later mounts are hidden and go even after a SIGKILL."""
    checked(LIBC.unshare(_NEW_MOUNT_NAMESPACE))
    checked(LIBC.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _SLAVE), None))


def try_to_keep_mounts_private() -> None:
    """Do that if it is allowed. If not, what a SIGKILL leaves is cleared with its scratch folder."""
    with suppress(OSError):
        keep_mounts_private()


def call_with_private_mounts(function: Callable[[], _T]) -> _T:
    """Call ``function``, which tries out a mount, in a child whose mounts cannot outlive it."""

    def privately() -> _T:
        try_to_keep_mounts_private()
        return function()

    try:
        return call_forked(privately, _TRIAL_WAIT_S)
    except ChildError as error:
        raise UntestableError(
            f"The process that tried out an image {error}.", "Check the free space, and run again."
        ) from None


def write_back(descriptor: int) -> None:
    """Write out and commit all that is dirty on the one filesystem that holds this open file."""
    checked(LIBC.syncfs(descriptor))


def probe(kind: str) -> None:
    """Raise ``OSError`` unless this process may mount and the kernel has this filesystem."""
    os.close(checked(LIBC.syscall(_FSOPEN, kind.encode(), _CLOSE_ON_EXEC)))
