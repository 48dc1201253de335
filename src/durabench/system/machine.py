"""Facts about this machine, and the limits that its cgroups put on a run."""

import math
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from durabench.records.schema import Machine
from durabench.system.linux.kernel_files import text_or_empty
from durabench.system.linux.mount_table import Mount, mount_table

_ALWAYS_REPORTED = ("durabench", "torch", "numpy", "safetensors")
#: For each kind of cgroup limit: its file, the file with the memory in use, and the prefix of those
#: keys in ``memory.stat`` that include child cgroups.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    # A process above this limit is throttled and not killed, but that would ruin every timing.
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
#: The key in ``cpu.stat`` for the time spent throttled, in cgroup versions 2 and 1, with its unit.
_THROTTLED_UNITS_S = {"throttled_usec": 1e-6, "throttled_time": 1e-9}


def describe_machine(libraries: Iterable[str] = ()) -> Machine:
    """Describe this machine, with the versions of those of the named packages that are installed."""
    versions = {"python": platform.python_version()}
    for name in (*_ALWAYS_REPORTED, *libraries):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    settings = sorted(Path("/proc/sys/vm").glob("dirty_*"))
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        kernel=platform.release(),
        cpu=_cpu(),
        cores=_cores(),
        memory_bytes=min([psutil.virtual_memory().total, *(limit for limit, _ in _own_limits())]),
        dirty_pages={path.name: value for path in settings if (value := text_or_empty(path))},
        libraries=versions,
    )


def available_memory_bytes() -> int:
    """Return how much can be allocated without swapping or hitting a cgroup limit, counting cache."""
    headroom = (max(limit - used, 0) for limit, used in _own_limits())
    return min([psutil.virtual_memory().available, *headroom])


def _own_limits() -> Iterator[tuple[int, int]]:
    return cgroup_limits(text_or_empty(Path("/proc/self/cgroup")), mount_table())


def cgroup_limits(membership: str, mounts: list[Mount]) -> Iterator[tuple[int, int]]:
    """Yield each memory limit on a process, with the bytes under it that cannot be reclaimed.

    ``membership`` is the text of the process's ``/proc/PID/cgroup``.
    """
    for folder in _cgroup_folders("memory", membership, mounts):
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            limit, usage = text_or_empty(folder / limit_file), text_or_empty(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                lines = text_or_empty(folder / "memory.stat").splitlines()
                statistics = dict(line.split()[:2] for line in lines if " " in line)
                # The total for the cache would include tmpfs files, which cannot be dropped.
                reclaimable = ("active_file", "inactive_file", "slab_reclaimable")
                cache_bytes = sum(int(statistics.get(prefix + key, 0)) for key in reclaimable)
                yield int(limit), max(int(usage) - cache_bytes, 0)


def throttled_s() -> float:
    """Return how long CPU limits have so far kept this process's cgroup from running."""
    return cgroup_throttled_s(text_or_empty(Path("/proc/self/cgroup")), mount_table())


def cgroup_throttled_s(membership: str, mounts: list[Mount]) -> float:
    """Add up the time that a cgroup and its ancestors were throttled, as any of them may set a limit."""
    total_s = 0.0
    for folder in _cgroup_folders("cpu", membership, mounts):
        for line in text_or_empty(folder / "cpu.stat").splitlines():
            key, _, value = line.partition(" ")
            if key in _THROTTLED_UNITS_S:
                total_s += int(value) * _THROTTLED_UNITS_S[key]
    return total_s


def usable_cores() -> int:
    """Return how many processes can run at once, given this one's affinity and its cgroup's quota."""
    quotas = cgroup_quotas(text_or_empty(Path("/proc/self/cgroup")), mount_table())
    return max(min([_cores(), *map(math.ceil, quotas)]), 1)


def cgroup_quotas(membership: str, mounts: list[Mount]) -> Iterator[float]:
    """Yield each limit on a process's processor time, as a number of cores."""
    for folder in _cgroup_folders("cpu", membership, mounts):
        quota_us, _, period_us = text_or_empty(folder / "cpu.max").partition(" ")
        if not quota_us:
            quota_us = text_or_empty(folder / "cpu.cfs_quota_us")
            period_us = text_or_empty(folder / "cpu.cfs_period_us")
        if quota_us.isdigit() and period_us.isdigit():
            yield int(quota_us) / int(period_us)


def _cgroup_folders(controller: str, membership: str, mounts: list[Mount]) -> Iterator[Path]:
    """Yield the folders of a process's cgroup and of its ancestors, in version 1 or 2."""
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        for mount in mounts:
            version_1 = controller in controllers.split(",") and controller in mount.options
            if mount.filesystem != ("cgroup" if version_1 else "cgroup2"):
                continue
            if controllers and not version_1:
                continue
            # In a container the mount may show only the process's own cgroup, under another name.
            inside = Path(name).is_relative_to(mount.root) and ".." not in Path(name).parts
            own = Path(name).relative_to(mount.root) if inside else Path()
            yield from (mount.point / folder for folder in (own, *own.parents))


def _cpu() -> str:
    for line in text_or_empty(Path("/proc/cpuinfo")).splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return platform.machine()


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 0
