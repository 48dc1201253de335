"""Mounts through the kernel's own calls: no process to start, and a refusal comes with its reason."""

import ctypes
import errno
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from durabench.system.linux.libc import AT_FDCWD, LIBC, checked
from durabench.system.processes.children import uninterrupted

# The same numbers on every architecture.
_MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT = 429, 430, 431, 432
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_CLOSE_ON_EXEC, _FROM_DESCRIPTOR = 1, 4
_DETACH, _NO_FOLLOW = 2, 8
_NEW_MOUNT_NAMESPACE = 0x20000
_RECURSIVE_SLAVE = 0x4000 | 0x80000
#: Options of the mount, which the filesystem never sees.
_ATTRIBUTES = {"nosuid": 2, "nodev": 4, "noexec": 8, "noatime": 0x10, "strictatime": 0x20}
_ATTRIBUTES |= {"nodiratime": 0x80, "defaults": 0, "relatime": 0, "atime": 0, "exec": 0}
_BUSY_WAIT_S = 2.0


class MountError(OSError):
    """``strerror`` holds the kernel's own words, where it had any."""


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
    """``before_attach`` is given the root's descriptor while the mount does not yet have a path."""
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
            said = [line[2:].strip() for line in _messages(context) if line.startswith("e ")]
            reason = "; ".join(said or logged()[-2:]) or error.strerror
            raise MountError(error.errno, reason) from None


def _messages(descriptor: int) -> Iterator[str]:
    with suppress(OSError):
        while message := os.read(descriptor, 8192):
            yield message.decode(errors="replace")


@contextmanager
def _kernel_log(device: str) -> Iterator[Callable[[], list[str]]]:
    """What the kernel logs about ``device`` from now on. Many refusals are explained only there."""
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


def _unmount(point: Path) -> None:
    """One that stays busy is detached, and goes with its last user."""
    deadline_s = time.monotonic() + _BUSY_WAIT_S
    with uninterrupted():
        while LIBC.umount2(os.fsencode(point), _NO_FOLLOW):
            if ctypes.get_errno() != errno.EBUSY or time.monotonic() > deadline_s:
                LIBC.umount2(os.fsencode(point), _DETACH | _NO_FOLLOW)
                return
            time.sleep(0.01)


def keep_mounts_private() -> None:
    """This process's later mounts are hidden from others, and go when it does, even by SIGKILL."""
    checked(LIBC.unshare(_NEW_MOUNT_NAMESPACE))
    checked(LIBC.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE_SLAVE), None))


def write_back(descriptor: int) -> None:
    """Writes out all that is dirty on this one filesystem, and commits it."""
    checked(LIBC.syncfs(descriptor))


def probe(kind: str) -> None:
    """Raises ``OSError`` unless this process may mount, and the kernel has this filesystem."""
    os.close(checked(LIBC.syscall(_FSOPEN, kind.encode(), _CLOSE_ON_EXEC)))
