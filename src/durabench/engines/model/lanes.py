"""Gives each of several processes its own directory at one and the same path.

A crash state must be built at the path that the run used, since a checkpoint may hold absolute paths. So
each lane takes a mount namespace of its own, and binds a private folder over the scratch folder.
"""

import ctypes
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.system.linux.libc import LIBC, checked
from durabench.system.linux.mounts import keep_mounts_private
from durabench.system.processes.children import ChildError, call_forked
from durabench.system.syscalls.ptrace import become_traceable

_NEW_USER_NAMESPACE, _BIND = 0x10000000, 0x1000
#: The header of ``capget`` and ``capset``: version 3 of their format, and this process.
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
#: The effective, permitted and inheritable capabilities, as 64 bits each.
_NO_CAPABILITIES = bytes(24)
_PROBE_TIMEOUT_S = 30.0


def available(scratch: Path) -> bool:
    """Return whether a forked process can have a lane in this folder."""

    def probe() -> None:
        with lane(scratch, 0):
            (scratch / "probe").touch(exist_ok=False)

    try:
        call_forked(probe, _PROBE_TIMEOUT_S)
    except ChildError:
        return False
    return True


@contextmanager
def lane(scratch: Path, number: int) -> Iterator[None]:
    """Make ``scratch`` an empty folder that no other process sees. Call it only in a forked process.

    The mount ends with the process, and the files are removed along with the real ``scratch``.
    """
    private = tempfile.mkdtemp(prefix=f"lane-{number}-", dir=scratch)
    # A process that has capabilities would lose them in a user namespace, and so behave differently.
    unprivileged = _capabilities() == _NO_CAPABILITIES
    if unprivileged:
        _enter_user_namespace()
    keep_mounts_private()
    source, target = os.fsencode(private), os.fsencode(scratch)
    checked(LIBC.mount(source, target, None, ctypes.c_ulong(_BIND), None))
    if unprivileged:
        # The namespace gave it every capability, with which a loader could read a forbidden file.
        checked(LIBC.capset(ctypes.create_string_buffer(_CAPABILITY_HEADER), _NO_CAPABILITIES))
    yield


def _capabilities() -> bytes:
    held = ctypes.create_string_buffer(len(_NO_CAPABILITIES))
    checked(LIBC.capget(ctypes.create_string_buffer(_CAPABILITY_HEADER), held))
    return held.raw


def _enter_user_namespace() -> None:
    """Gain the right to make mounts of one's own, as the same user and group as before."""
    user, group = os.geteuid(), os.getegid()
    # After a change of user, a process may not write to its own files in /proc without this.
    become_traceable()
    checked(LIBC.unshare(_NEW_USER_NAMESPACE))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
