"""Reads the kernel's running totals of processor time and I/O, for the machine and for our processes.

One reading says little. The difference between two shows what was used in between, and by whom.
"""

import os
import platform
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from durabench.system.linux.kernel_files import text_or_empty
from durabench.system.machine import throttled_s

#: On Linux this process is the parent of all the kernel's threads. A container cannot see it.
_KERNEL_PARENT_PID, _KERNEL_PARENT_NAME = 2, "kthreadd"


@dataclass(frozen=True)
class Used:
    """What a core or a process has used so far. A process's totals include its ended children."""

    user_s: float = 0
    system_s: float = 0
    steal_s: float = 0
    read_bytes: int = 0
    written_bytes: int = 0
    write_calls: int = 0


@dataclass(frozen=True)
class Usage:
    """One reading of the totals."""

    #: It is the same for all processes under one kernel, even in different containers.
    host: str
    at_s: float
    #: The cores that this process may run on, by number.
    cores: dict[int, Used]
    #: Our processes, by the namespace of their process id and that id.
    own: dict[tuple[str, int], Used]
    #: The processor time of each kernel thread, or ``None`` if they cannot be seen.
    kernel_threads_s: dict[int, float] | None
    throttled_s: float
    #: The bytes that each block device has read and written, by its name.
    device_bytes: dict[str, int]


def read_usage(servers: Collection[int] = ()) -> Usage:
    """Take a reading. Our processes are this one, its descendants, and those in ``servers``."""
    own = [psutil.Process(), *psutil.Process().children(recursive=True)]
    for pid in servers:
        with suppress(psutil.Error):
            own.append(psutil.Process(pid))
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return Usage(
        host=text_or_empty("/proc/sys/kernel/random/boot_id") or platform.node(),
        kernel_threads_s=_kernel_threads_s(),
        throttled_s=throttled_s(),
        device_bytes=_device_bytes(),
        # These three come last and together, because they are set against each other.
        own={(namespace, process.pid): _used_by(process) for process in own},
        cores=_cores(),
        at_s=time.monotonic(),
    )


def fuse_servers() -> set[int]:
    """Return the ids of the processes that serve FUSE mounts, as far as this user can see them."""
    found = set()
    for pid in psutil.pids():
        with suppress(OSError):
            if "/dev/fuse" in _link_targets(Path(f"/proc/{pid}/fd").iterdir()):
                found.add(pid)
    return found


def _link_targets(links: Iterable[Path]) -> set[str]:
    targets = set()
    for link in links:
        with suppress(OSError):
            targets.add(os.readlink(link))
    return targets


def _cores() -> dict[int, Used]:
    cores = {
        number: Used(times.user + times.nice, times.system, getattr(times, "steal", 0))
        for number, times in enumerate(psutil.cpu_times(percpu=True))
    }
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(cores)
    # Some containers list only their own cores, and number them from zero.
    return {n: cores[n] for n in allowed} if allowed <= cores.keys() else cores


def _used_by(process: psutil.Process) -> Used:
    user_s = system_s = 0.0
    read_bytes = written_bytes = write_calls = 0
    # The process may have ended, and not every system counts a process's I/O.
    with suppress(psutil.Error, AttributeError, ValueError):
        times = process.cpu_times()
        user_s, system_s = times.user + times.children_user, times.system + times.children_system
        moved = process.io_counters()
        read_bytes, written_bytes = moved.read_bytes, moved.write_bytes
        write_calls = moved.write_count
    return Used(
        user_s,
        system_s,
        read_bytes=read_bytes,
        written_bytes=written_bytes,
        write_calls=write_calls,
    )


def _kernel_threads_s() -> dict[int, float] | None:
    if text_or_empty(f"/proc/{_KERNEL_PARENT_PID}/comm") != _KERNEL_PARENT_NAME:
        return None
    times_s = {}
    for thread in psutil.Process(_KERNEL_PARENT_PID).children():
        with suppress(psutil.Error):
            times = thread.cpu_times()
            times_s[thread.pid] = times.user + times.system
    return times_s


def _device_bytes() -> dict[str, int]:
    try:
        devices = psutil.disk_io_counters(perdisk=True, nowrap=False)
    except (OSError, NotImplementedError, ValueError):
        return {}
    return {name: moved.read_bytes + moved.write_bytes for name, moved in devices.items()}
