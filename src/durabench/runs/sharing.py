"""Storage as several ranks see it. A directory may be shared by all hosts, or be local to each."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from durabench.storage.directory import Directory
from durabench.storage.storage import Storage
from durabench.strategies.sharded import SHARED
from durabench.system.processes.teams import Team
from durabench.system.scratch.folders import scratch_folder


def as_seen_by(team: Team, storage: Directory, ranks: int) -> Directory:
    """Find out which ranks share the directory, by having each look for the others' folders."""
    if team.size == 1:
        return replace(storage, hosts=(0,) * ranks)
    with scratch_folder(storage.directory) as mine:
        names = team.gather(mine.relative_to(storage.directory))
        first = next(n for n, name in enumerate(names) if (storage.directory / name).exists())
        found = team.gather((first, storage.refused))
    hosts = tuple(first for first, _ in found)
    refused = {call: reason for _, theirs in found for call, reason in theirs.items()}
    if len(set(hosts)) > 1:
        refused[SHARED] = "each host has its own"
    return replace(storage, hosts=hosts, refused=refused)


@contextmanager
def fresh_for(team: Team, storage: Storage, room_bytes: int) -> Iterator[Path]:
    """Yield a fresh directory that is made once for all the ranks that share the storage."""
    maker = storage.hosts[team.rank]
    with storage.fresh(room_bytes) if team.rank == maker else nullcontext() as made:
        names = team.gather(made and made.relative_to(storage.directory))
        yield storage.directory / str(names[maker])
        team.gather("no rank is using it any more")
