"""Measures what other work did while a round was timed: all that the machine did, less our own part.

Our part includes every rank on the host and all that they started. It also includes the kernel's
threads and any FUSE server under the target, since those do the writing for us. The totals are read
between the steps of a round, and never inside a timed span.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from durabench.records.host_load import HostLoad
from durabench.records.sizes import KIB
from durabench.storage.devices import block_devices
from durabench.system.linux.mount_table import Mount, mount_of
from durabench.system.processes.teams import Team
from durabench.system.usage import Usage, Used, fuse_servers, read_usage

#: The kernel charges no process for a journal commit, and any write of ours may be followed by one.
#: btrfs writes the most for one, at about 60 KiB.
_COMMIT_BYTES = 64 * KIB


@dataclass(frozen=True)
class Devices:
    """The block devices that a round's files go to, by the kernel's names for them."""

    disks: Sequence[str] = ()
    #: The loop device of a scratch image. All of its traffic is ours, and goes on to the disks.
    loops: Sequence[str] = ()
    #: How many times the filesystem writes each byte of a file.
    copies: int = 1


class LoadMeter:
    """Adds up the load between each ``start`` and ``pause``. All ranks must call it in step."""

    def __init__(self, team: Team, target: Path, directory: Path) -> None:
        """``target`` is the user's directory, and ``directory`` is the round's, perhaps in an image."""
        self._team = team
        under, mount = mount_of(target), mount_of(directory)
        self._devices = Devices(
            disks=_disks_of(under),
            loops=_disks_of(mount) if mount != under else (),
            copies=2 if under and "data=journal" in under.options else 1,
        )
        self._servers = fuse_servers() if under and under.is_fuse else set()
        self._windows: list[HostLoad] = []
        self.start()

    def start(self) -> None:
        self._started = self._read()

    def pause(self) -> HostLoad:
        """End a window, and return its load on this host.

        Do so before killing a process, or its children's use would seem another's.
        """
        ended = self._read()
        self._windows.append(load_between(self._started, ended, self._devices))
        self._started = ended
        return self._windows[-1]

    def take(self) -> HostLoad | None:
        """Return the load since the last call, or ``None`` if this system does not count it."""
        self.pause()
        totals: Counter[str] = Counter()
        for window in self._windows:
            totals.update(window.model_dump(exclude_none=True))
        mine = dict(totals, cores=self._windows[-1].cores)
        self._windows = []
        # Some sandboxes show zero for every core, which must not pass for a quiet machine.
        counted = any(core.user_s for core in self._started.cores.values())
        if not (ranks := [load for load in self._team.gather(counted and mine) if load]):
            return None
        names = {name for load in ranks for name in load}
        return HostLoad(**{n: round(max(load.get(n, 0) for load in ranks), 6) for n in names})

    def _read(self) -> Usage:
        """Return a reading in which the processes and cores of every rank on this host are ours."""
        mine = read_usage(self._servers)
        own, cores = {}, {}
        for theirs in [*self._team.gather(mine), mine]:
            if theirs.host == mine.host:
                own.update(theirs.own)
                cores.update(theirs.cores)
        return replace(mine, own=own, cores=cores)


def load_between(before: Usage, after: Usage, devices: Devices) -> HostLoad:
    """Return what was used between two readings by anything but our own work."""
    numbers = before.cores.keys() & after.cores.keys()
    host = _rise((before.cores[n] for n in numbers), (after.cores[n] for n in numbers))
    own = _rise(before.own.values(), after.own.values())
    # A container cannot see the kernel's threads, so there all system time but ours may be theirs.
    kernel_s = max(host.system_s - own.system_s, 0)
    if before.kernel_threads_s is not None and after.kernel_threads_s is not None:
        earlier_s = before.kernel_threads_s
        threads_s = (max(s - earlier_s.get(pid, 0), 0) for pid, s in after.kernel_threads_s.items())
        kernel_s = min(kernel_s, sum(threads_s))
    own_cpu_s = own.user_s + own.system_s + kernel_s

    def busiest(names: Sequence[str]) -> int | None:
        """The devices of one filesystem may mirror each other, so their traffic is not added up."""
        known = before.device_bytes.keys() & after.device_bytes.keys() & set(names)
        return max((after.device_bytes[n] - before.device_bytes[n] for n in known), default=None)

    own_bytes = other_bytes = None
    # Every round writes. If the kernel counted none of it, all of our I/O would seem another's.
    if own.written_bytes and (disk_bytes := busiest(devices.disks)) is not None:
        own_bytes = own.read_bytes + own.written_bytes * devices.copies
        own_bytes = max(own_bytes, busiest(devices.loops) or 0)
        other_bytes = max(disk_bytes - own_bytes - own.write_calls * _COMMIT_BYTES, 0)
    return HostLoad(
        window_s=after.at_s - before.at_s,
        cores=len(numbers),
        own_cpu_s=own_cpu_s,
        other_cpu_s=max(host.user_s + host.system_s - own_cpu_s, 0),
        steal_s=host.steal_s,
        throttled_s=max(after.throttled_s - before.throttled_s, 0),
        own_io_bytes=own_bytes,
        other_io_bytes=other_bytes,
    )


def _rise(before: Iterable[Used], after: Iterable[Used]) -> Used:
    first, last = (
        map(sum, zip(*map(astuple, [Used(), *side]), strict=True)) for side in (before, after)
    )
    return Used(*(max(end - start, 0) for start, end in zip(first, last, strict=True)))


def _disks_of(mount: Mount | None) -> list[str]:
    """Name the whole disk for a partition, since work on any other partition competes with ours."""
    devices = block_devices(mount) if mount else []
    return [(d.parent if (d / "partition").exists() else d).name for d in devices]
