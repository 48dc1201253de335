"""Facts about this machine, and the memory that a run may really use."""

import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from durabench.records.schema import Machine
from durabench.system.linux.mount_table import Mount, mount_table

_ALWAYS = ("durabench", "torch", "numpy", "safetensors")
#: A cgroup's limit, its use, and the prefix of the statistics that count its descendants too.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    # Past this one a process is throttled, which would ruin every timing.
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def describe_machine(libraries: Iterable[str] = ()) -> Machine:
    """``libraries`` are distribution names. Those that are not installed are left out."""
    versions = {"python": platform.python_version()}
    for name in (*_ALWAYS, *libraries):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    settings = sorted(Path("/proc/sys/vm").glob("dirty_*"))
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        kernel=platform.release(),
        cpu=_cpu(),
        cores=_cores(),
        memory_bytes=min([psutil.virtual_memory().total, *(limit for limit, _ in _own_limits())]),
        dirty_pages={path.name: value for path in settings if (value := _text(path))},
        libraries=versions,
    )


def available_memory_bytes() -> int:
    """What can be allocated without swapping or meeting a cgroup's limit. Cache counts as free."""
    headroom = (max(limit - used, 0) for limit, used in _own_limits())
    return min([psutil.virtual_memory().available, *headroom])


def _own_limits() -> Iterator[tuple[int, int]]:
    return cgroup_limits(_text(Path("/proc/self/cgroup")), mount_table())


def cgroup_limits(membership: str, mounts: list[Mount]) -> Iterator[tuple[int, int]]:
    """Each memory limit above a process, with the bytes in use under it that cannot be reclaimed."""
    for folder in _cgroup_folders(membership, mounts):
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            limit, usage = _text(folder / limit_file), _text(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                lines = _text(folder / "memory.stat").splitlines()
                statistics = dict(line.split()[:2] for line in lines if " " in line)
                # Not the total of the cache, which holds tmpfs files: those cannot be dropped.
                reclaimable = ("active_file", "inactive_file", "slab_reclaimable")
                cache_bytes = sum(int(statistics.get(prefix + key, 0)) for key in reclaimable)
                yield int(limit), max(int(usage) - cache_bytes, 0)


def _cgroup_folders(membership: str, mounts: list[Mount]) -> Iterator[Path]:
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        for mount in mounts:
            version_1 = "memory" in controllers.split(",") and "memory" in mount.options
            if mount.filesystem != ("cgroup" if version_1 else "cgroup2"):
                continue
            if controllers and not version_1:
                continue
            # A container may see only its own branch, under a name that does not match.
            inside = Path(name).is_relative_to(mount.root) and ".." not in Path(name).parts
            own = Path(name).relative_to(mount.root) if inside else Path()
            yield from (mount.point / folder for folder in (own, *own.parents))


def _cpu() -> str:
    for line in _text(Path("/proc/cpuinfo")).splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return platform.machine()


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 0


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
